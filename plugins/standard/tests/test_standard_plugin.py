"""The plugin has all its ops, and their specs change nothing but what the kit can judge."""

import collections
import types

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock_standard import plugin

OPS_PER_FAMILY = {
    "Unary": 40,
    "Casts and complex numbers": 8,
    "Broadcasting": 39,
    "Activations": 20,
    "Reductions and scans": 14,
    "Segments": 13,
    "Sorting and searching": 12,
    "Matrices": 25,
    "Fourier": 8,
    "Convolution": 13,
    "Pooling": 11,
    "Normalisation and losses": 10,
    "Layout": 26,
    "Gather and scatter": 14,
    "Making and measuring": 11,
    "Images": 12,
    "Random": 13,
    "Variables": 17,
    "Strings": 5,
    "Detection and images": 10,
    "Speech": 2,
    "Sparse and ragged": 14,
    "Lists": 8,
    "Quantization": 14,
    "Special functions": 11,
}
SPECS = [spec for spec in plugin.opdock_ops() if isinstance(spec.op, str)]


def test_it_has_each_family_of_tensorflows_ops():
    stock = [spec for spec in SPECS if hasattr(tf.raw_ops, spec.op)]
    assert collections.Counter(spec.family for spec in stock) == OPS_PER_FAMILY
    assert len({spec.op for spec in stock}) == len(stock) == 370


def test_each_spec_says_what_is_sampled_and_how_it_is_compared():
    for spec in SPECS:
        assert spec.scenarios or (spec.reference and spec.samples.__doc__), spec.op
        assert spec.compare.__doc__ if callable(spec.compare) else spec.compare, spec.op


def test_builders_accept_what_the_samples_never_draw():
    x = np.ones([1] * 7, np.float32)
    assert opdock.ops.Abs().call(x=x).y.shape == x.shape
    quantized = tf.constant([1], tf.qint8)
    assert opdock.ops.Identity().call(input=quantized).output.dtype == tf.qint8
    assert opdock.ops.Unique().call(x=[np.nan, 1.0]).y.shape == [2]


@pytest.fixture(scope="module")
def registries():
    """One with the plugin, and one with all of it but the specs that name an op."""
    hooks = {name: getattr(plugin, name) for name in dir(plugin) if name.startswith("opdock_")}
    declared = [spec for spec in plugin.opdock_ops() if not isinstance(spec.op, str)]
    hooks["opdock_ops"] = opdock.hookimpl(lambda: declared)
    without_specs = types.ModuleType("without_specs")
    vars(without_specs).update(hooks)
    return opdock.Registry([plugin]), opdock.Registry([without_specs])


def test_install_finds_the_same_ops_and_kernels(registries):
    def offered(registry):
        kernels = [(kernel.op_name, kernel.name) for kernel in registry.kernels()]
        return [op.schema.name for op in registry.ops()], kernels

    with_specs, without_specs = registries
    assert with_specs.named_specs() and not without_specs.named_specs()
    assert offered(with_specs) == offered(without_specs)


def test_inspect_and_port_are_unchanged(registries, tmp_path):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float16, [None, 3])
        tf.reduce_sum(tf.nn.elu(x), 0)
        tf.raw_ops.Rint(x=x)  # The CPU has no float16 kernel.
    model = tmp_path / "model.pb"
    model.write_bytes(graph.as_graph_def().SerializeToString())
    reports = [opdock.inspect(model, registry=registry) for registry in registries]
    assert reports[0] == reports[1]
    assert [blocker.node for blocker in reports[0].blockers] == ["Rint"]

    copies = [tmp_path / "with.pb", tmp_path / "without.pb"]
    for registry, copy in zip(registries, copies, strict=True):
        report = opdock.port(model, copy, outputs=["Sum"], all=True, registry=registry)
        assert [change.kind for change in report.changes] == ["pruned"]
    first, second = (tf.compat.v1.GraphDef.FromString(copy.read_bytes()) for copy in copies)
    assert first == second
