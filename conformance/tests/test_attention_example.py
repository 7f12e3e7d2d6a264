"""examples/attention: the kit passes the right kernel, and catches each wrong one."""

import importlib
from pathlib import Path

import pytest

import opdock
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options
from opdock_conformance.scripts.writing import with_detail

CAUGHT_BY = {
    "no_rescaling": "values.sizes",
    "drops_the_tail": "values.sizes",
    "ignores_the_past": "values",
    "no_shift": "values.rows",
    "no_extra_length": "values",
    "last_blocks_gradient": "gradients.sizes",
}


@pytest.fixture(scope="module")
def registry():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples" / "attention")
        yield opdock.Registry([importlib.import_module("blockwise_attention.plugin")])


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "check": [*(f"{c}$" for c in CAUGHT_BY.values()), "shapes.static"]},
        pytest.param({}, marks=pytest.mark.slow),
    ],
)
def test_the_right_kernel_passes(registry, examine, options):
    results = [evidence.result for evidence in examine(registry, **options)]
    assert {result.kernel for result in results} == {"blockwise"}
    assert [(r.id, r.message) for r in results if r.status not in ("passed", "skipped")] == []
    assert {result.check for result in results if result.status == "passed"} > {*CAUGHT_BY.values()}


def test_a_gradient_that_is_0_because_two_long_sums_cancel_passes(registry, examine):
    one_key = {"batch": 1, "heads": 1, "time": 1, "past": 0, "depth": 2, "width": 65_537}
    (evidence,) = examine(registry, dtype="float32", check="gradients.sizes", sizes=one_key)
    assert (evidence.result.status, evidence.result.slack_elements > 0) == ("passed", True)


def test_each_wrong_kernel_is_listed(registry):
    assert {kernel.name for kernel in registry.kernels("CausalAttention")} == {
        "blockwise",
        *CAUGHT_BY,
    }


@pytest.mark.parametrize(("kernel", "check"), CAUGHT_BY.items())
@pytest.mark.slow
def test_a_wrong_kernel_is_caught_and_its_script_fails(
    registry, examine, monkeypatch, kernel, check
):
    (evidence,) = examine(registry, kernel=kernel, dtype="float32", check=f"{check}$")
    assert (evidence.result.status, evidence.result.kit_error) == ("failed", False)
    monkeypatch.setattr(opdock, "default_registry", lambda: registry)
    with pytest.raises(AssertionError, match="expected"):
        exec(with_detail(evidence, Setup(Options())).detail.script, {})
