"""`opdock bench` and its timer. No test depends on how fast the machine is."""

import itertools
import json
import os
import types
from typing import Annotated

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

import opdock
from opdock import Kernel, OpSpec
from opdock_conformance import bench_runner, commands, timing
from opdock_conformance.bench.examiner import BenchExaminer
from opdock_conformance.errors import UsageError
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options


class Clock:
    """Stands for `time`. Threads spin, and a device works, until the times that it holds."""

    def __init__(self):
        self.now = self.cpu = self.spinning_until = self.device_busy_until = 0.0

    def sleep(self, seconds):
        self.cpu += min(seconds, max(self.spinning_until - self.now, 0))
        self.now += seconds

    def wait(self):
        self.now = max(self.now, self.device_busy_until)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    time = types.SimpleNamespace(
        perf_counter=lambda: clock.now,
        monotonic=lambda: clock.now,
        process_time=lambda: clock.cpu,
        sleep=clock.sleep,
    )
    monkeypatch.setattr(timing, "time", time)
    return clock


def test_the_timer_leaves_out_the_first_call_and_waits_for_the_device(clock):
    conversions, turns = [30], []

    def converts():
        clock.now += conversions.pop() if conversions else 0.002

    def enqueues():
        clock.device_busy_until = max(clock.now, clock.device_busy_until) + 0.005

    seconds = timing.interleave({"a": converts, "b": enqueues}, clock.wait, turns.append)
    assert seconds["a"] == pytest.approx([0.002] * timing.ROUNDS)
    assert seconds["b"] == pytest.approx([0.005] * timing.ROUNDS)
    assert turns == ["a", "b"] * (1 + timing.ROUNDS)


def test_no_turn_starts_while_threads_spin(clock):
    def leaves_threads():
        clock.now += 0.1
        clock.spinning_until = clock.now + 0.3

    def is_slowed_by_them():
        clock.now += 0.2 if clock.now < clock.spinning_until else 0.1

    seconds = timing.interleave({"peer": leaves_threads, "ours": is_slowed_by_them})
    assert seconds["ours"] == pytest.approx([0.1] * timing.ROUNDS)
    clock.spinning_until = np.inf
    with pytest.warns(timing.BusyThreadsWarning):
        timing.interleave({"ours": is_slowed_by_them})


class Cube(opdock.Op):
    class Inputs(opdock.Tensors):
        x: Annotated[opdock.TensorLike, opdock.Shape("rows, columns")]

    class Outputs(opdock.Tensors):
        y: Annotated[opdock.Tensor, opdock.Shape("rows, columns")]

    call = opdock.Call(Inputs, Outputs)
    build = opdock.Build(Inputs, Outputs)


def right(x):
    return x * x * x


def wrong_in_wide_rows(x):
    return x * x * x * (1.01 if x.shape[1] == 77 else 1)


def wrong_gradient(x):
    return x * x * tf.stop_gradient(x)


def needs_a_plain_environment(x):
    assert "MALLOC_PERTURB_" not in os.environ and "NUMBA_BOUNDSCHECK" not in os.environ
    return right(x)


def from_the_fifth_call(fail):
    calls = itertools.count(1)
    return lambda x: right(x) if next(calls) < 5 else fail()


@pytest.fixture
def bench(plugin_of, monkeypatch, tmp_path):
    """Runs the command on the op Cube, and gives its outcome and its rows."""
    for name in ("MALLOC_PERTURB_", "NUMBA_BOUNDSCHECK"):
        monkeypatch.delenv(name, raising=False)
    kernels = [
        Kernel(Cube, right, name="right", priority=1),
        Kernel(Cube, needs_a_plain_environment, name="forward_only", has_gradient=False),
        Kernel(Cube, wrong_in_wide_rows, name="wrong"),
        Kernel(Cube, wrong_gradient, name="wrong_gradient"),
        Kernel(Cube, lambda x: os.abort(), name="aborts"),
        Kernel(Cube, from_the_fifth_call(os.abort), name="aborts_later"),
        Kernel(Cube, from_the_fifth_call(lambda: 1 / 0), name="raises_later"),
        Kernel(Cube, right, name="absent", unavailable=lambda: "it needs a library"),
    ]
    plugin = plugin_of([OpSpec(Cube, reference=lambda x: x**3)], kernels)
    run = bench_runner.bench
    monkeypatch.setattr(bench_runner, "bench", lambda options: run(options, [plugin]))

    def invoke(*arguments):
        path = tmp_path / "bench.json"
        sizes = ["--size", "rows=3", "--size", "columns=77"]
        outcome = CliRunner().invoke(commands.bench, ["Cube", *sizes, "--json", path, *arguments])
        assert path.exists(), outcome.exception
        report = json.loads(path.read_text())
        assert (report["default"], report["shapes"]) == ("right", {"x": [3, 77]})
        return outcome, {(row["kernel"], row["work"]): row for row in report["rows"]}

    return invoke


def test_only_the_right_kernels_are_timed(bench):
    outcome, rows = bench()
    assert outcome.exit_code == 1
    assert {key: (row["status"], bool(row["seconds"])) for key, row in rows.items()} == {
        ("right", "forward"): ("passed", True),
        ("right", "with gradients"): ("passed", True),
        ("forward_only", "forward"): ("passed", True),
        ("wrong", "forward"): ("failed", False),
        ("wrong_gradient", "forward"): ("passed", False),
        ("wrong_gradient", "with gradients"): ("failed", False),
        ("aborts", "forward"): ("crashed", False),
        ("aborts_later", "forward"): ("crashed", False),
        ("aborts_later", "with gradients"): ("passed", False),
        ("raises_later", "forward"): ("failed", False),
        ("raises_later", "with gradients"): ("passed", False),
        ("absent", "forward"): ("skipped", False),
    }
    assert rows["right", "forward"]["ratio"] == {"low": 1, "median": 1, "high": 1}
    assert rows["forward_only", "forward"]["ratio"]["median"] > 0
    assert all(word in outcome.output for word in ("right (default)", "SIGABRT", "ZeroDivision"))


@pytest.mark.slow
def test_each_named_kernel_must_be_timed(bench):
    outcome, rows = bench("--kernel", "forward_only")
    assert (outcome.exit_code, {kernel for kernel, _ in rows}) == (0, {"right", "forward_only"})
    outcome, _ = bench("--kernel", "forward_only", "--kernel", "absent")
    assert isinstance(outcome.exception, UsageError)
    assert str(outcome.exception) == "absent was not timed: it needs a library"


@pytest.mark.slow
def test_a_runtime_is_timed_beside_tensorflow():
    report = bench_runner.bench(Options.checked({"op": "Tanh", "kernel": "xla"}))
    assert report.exit_code == 0
    assert [row.kernel for row in report.rows if row.ratio] == ["native", "native", "xla", "xla"]


@pytest.mark.slow
def test_a_known_defect_of_a_gradient_leaves_the_forward_time():
    sizes = {"time": 3, "batch": 2, "features": 4, "units": 5}
    report = bench_runner.bench(
        Options.checked({"op": "BlockLSTM", "kernel": "native", "sizes": sizes})
    )
    native = [(row.status, bool(row.seconds)) for row in report.rows if row.kernel == "native"]
    assert (report.exit_code, native) == (0, [("passed", True), ("xfailed", False)])


def plan(**options):
    return BenchExaminer(opdock.default_registry(), Setup(Options.checked(options))).plan()


@pytest.mark.parametrize(
    ("op", "shapes"),
    [("AddV2", {"x": [512, 512], "y": [512, 512]}), ("Softmax", {"logits": [512, 512]})],
)
def test_an_op_by_name_gets_a_plain_large_call(op, shapes):
    assert plan(op=op).shapes == shapes


def test_given_sizes_are_kept_and_every_step_runs():
    found = plan(op="BlockLSTM", sizes={"time": 100, "batch": 2, "features": 3, "units": 4})
    assert (found.shapes["x"], found.attrs["seq_len_max"]) == ([100, 2, 3], "100")


@pytest.mark.parametrize(("size", "default"), [(8, "native"), (2**21, "fused")])
def test_the_default_is_that_of_the_call(size, default):
    if opdock.fused.unavailable(variables=True):
        pytest.skip("TensorFlow lacks the symbols for variables")
    assert plan(op="ResourceApplyRMSProp", sizes={"shape_0": size}).default == default


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "Softmax", "sizes": {"rows": 3}}, "no selected op has this size"),
        ({"op": "BlockLSTM", "sizes": {"unit": 3}}, "sizes: .*units"),
        ({"op": "BlockLSTM", "sizes": {"units": 2**20}}, "too large a call"),
        ({"op": "Softmax", "dtype": "int8"}, "--dtype int8"),
        ({"op": "Softmax", "kernel": "fast"}, "--kernel fast"),
        ({"op": "Softmax", "device": "NPU"}, "there is no device NPU"),
        ({"op": "NoOp"}, "has no reference"),
    ],
)
def test_a_mistake_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        plan(**options)
