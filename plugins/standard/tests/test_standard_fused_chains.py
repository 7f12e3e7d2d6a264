"""The graphs of the chain checks are really fused, so that the checks judge the fused kernels."""

import contextlib
import types

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import opdock
from opdock_standard.ops.fused_chains import judge_chains


@pytest.mark.parametrize(
    ("op", "second", "fused"),
    [
        ("MatMul", "BiasAdd", "BiasAdd"),
        ("Conv2D", "BiasAdd", "BiasAdd"),
        ("Conv2D", "FusedBatchNormV3", "FusedBatchNorm"),
    ],
)
def test_grappler_fuses_the_chains(op, second, fused):
    registry = opdock.default_registry()
    trial = types.SimpleNamespace(
        builder=registry.op(op)().target_device_name("/CPU:0").using("native"),
        kernel=next(kernel for kernel in registry.kernels(op) if kernel.is_native),
        dtype="float32",
        rng=np.random.default_rng(0),
    )
    # With oneDNN, TensorFlow refuses its own fusion of a batch norm and Tanh.
    refusal = contextlib.suppress(tf.errors.UnimplementedError)
    with context.collect_graphs(optimized=True) as graphs, refusal:
        judge_chains(trial, second)

    fusions = {
        tuple(name.decode() for name in node.attr["fused_ops"].list.s)
        for graph in graphs
        for node in graph.node
        if f"Fused{op}" in node.op
    }
    assert {(fused, "Relu"), (fused, "Relu6"), (fused, "Elu")} <= fusions
