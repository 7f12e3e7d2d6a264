"""Pickles name modules by path, so those from a release must load after the modules move."""

import pickle
from pathlib import Path

import pytest

from opdock import ops

STORED = Path(__file__).with_name("stored")


def test_builders_pickled_by_the_first_release_load():
    lstm, matmul, cell = pickle.loads((STORED / "builders-1.pickle").read_bytes())
    placed = ops.BlockLSTM(forget_bias=0.5).target_device_name("/CPU:0")
    assert lstm == placed.using("portable").named("lstm")
    assert matmul.call(a=[[1.0], [2.0]], b=[[3.0], [4.0]]).product.numpy().tolist() == [[11.0]]
    assert repr(cell) == "LSTMBlockCell(use_peephole=True)"


@pytest.mark.parametrize(
    "path",
    [
        "attrs.TypeAttr",
        "builder.Call",
        "dtypes.dtype_name",
        "inst.Input",
        "kernel.RawOp",
        "registry.Registry",
        "schema.Arg",
        "shapes.Dim",
        "specs.OpSpec",
        "specs.ExpectedFailure",
        "tensors.Shape",
        "validation.Invocation",
        "models.report.ModelReport",
        "models.specs.Repair",
        "runtime.xla.compiled",
    ],
)
def test_a_name_that_a_failure_script_may_have_pickled_loads(path):
    module, _, name = f"opdock.{path}".rpartition(".")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name
