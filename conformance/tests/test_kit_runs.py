"""The kit end to end, on kernels of one small op that go wrong in different ways."""

import json
import signal
import subprocess
import sys
import time
from typing import Annotated
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest

import opdock
from opdock_conformance import ConformanceError, Report, check_kernel, conform

PLUGIN = """
import os, signal, time
from typing import Annotated, Literal
import numpy as np
import opdock
from opdock import Attr, Call, Op, Shape, Tensor, Tensors

def no_cubes(call):
    call.require(call.attrs["mode"] != "cube", "cubes are not supported")

class Scale(Op, rules=[no_cubes]):
    factor: Attr[float] = Attr(2.0, samples=(-3.0,))
    mode: Attr[Literal["plain", "cube"]] = Attr("plain")
    class Inputs(Tensors):
        x: Annotated[Tensor, Shape("batch, width")]
    class Outputs(Tensors):
        y: Annotated[Tensor, Shape("batch, width")]
    call = Call(Inputs, Outputs)

def right(x, factor, mode):
    return x * factor

def wide_rows(x, factor, mode):
    return x * (factor + (factor < 0 and x.shape[1] > 2))

def segfaults(x, factor, mode):
    os.kill(os.getpid(), signal.SIGSEGV)

def hangs(x, factor, mode):
    time.sleep(1000)

def hoards(x, factor, mode):
    hoard = []
    while len(hoard) < 60:
        hoard.append(np.ones(2**23))
    time.sleep(1000)

def calls_python(x, factor, mode):
    import tensorflow as tf
    return tf.py_function(lambda x: x * factor, [x], x.dtype)

def shouts(x, factor, mode):
    raise ValueError("</pre><script>document.title='owned'</script> [bold] \\x1b[2J\\x00")

@opdock.hookimpl
def opdock_ops():
    return [opdock.OpSpec(Scale, reference=lambda x, factor, mode: x * factor)]

@opdock.hookimpl
def opdock_kernels():
    loose = {"float32": opdock.Tolerance(0.5, 0.25)}
    kernels = [opdock.Kernel(Scale, right, name="loose", dtypes=("float32",), tolerances=loose)]
    return kernels + [
        opdock.Kernel(Scale, fn, name=fn.__name__, dtypes=("float32",), backends=("cpu", "tpu"))
        for fn in (right, wide_rows, segfaults, hangs, hoards, shouts, calls_python)
    ]
"""


def command(*arguments):
    return [sys.executable, "-m", "opdock", "conform", *map(str, arguments)]


def run(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def environment(install_plugin):
    return install_plugin("acme", PLUGIN)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reports")


@pytest.fixture(scope="module")
def finished(environment, folder):
    files = ("--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--scripts", "scripts")
    limits = ("--timeout", 8, "--memory", 1.5, "-j", 2)
    return run(
        command("--plugin", "acme", "--check", "value?", *files, *limits),
        env=environment,
        cwd=folder,
    )


@pytest.fixture(scope="module")
def results(finished, folder):
    assert finished.returncode == 1, finished.stderr
    report = Report.load(folder / "r.json")
    return {result.kernel: result for result in report.results if result.backend == "cpu"}


def test_a_dead_worker_costs_one_result_and_the_run_goes_on(results):
    assert {kernel: result.status for kernel, result in results.items()} == {
        **dict.fromkeys(["loose", "right", "calls_python"], "passed"),
        **dict.fromkeys(["wide_rows", "shouts"], "failed"),
        **dict.fromkeys(["segfaults", "hangs", "hoards"], "crashed"),
    }
    assert (
        "SIGSEGV" in results["segfaults"].message and "in segfaults" in results["segfaults"].message
    )
    assert "hung" in results["hangs"].message
    assert "memory" in results["hoards"].message


def test_a_failure_is_shrunk_to_the_smallest_case(results):
    detail = results["wide_rows"].detail
    assert (detail.attrs, detail.shapes) == ({"factor": "-3.0"}, {"x": "(1, 3)"})
    assert float(detail.worst.got) == pytest.approx(float(detail.worst.expected) * 2 / 3)


def test_a_failures_script_fails_the_same_way(results, folder, environment):
    script = folder / "scripts" / "Scale_wide_rows_cpu_float32_values.py"
    done = run([sys.executable, script], env=environment)
    assert done.returncode == 1 and results["wide_rows"].message in done.stderr


def test_the_report_says_what_was_not_proved(results, finished, folder):
    report = json.loads((folder / "r.json").read_text())
    assert {(r["status"], r["message"]) for r in report["results"] if r["backend"] == "tpu"} == {
        ("skipped", "there is no TPU device here")
    }
    assert {"op": "Scale", "kernel": "right", "attribute": "mode", "values": ["'cube'"]} in report[
        "unexercised"
    ]
    assert "Scale loose float32: rtol 0.5, atol 0.25" in finished.stdout


def test_a_plugins_text_stays_text(results, finished, folder):
    assert "[bold] \\x1b[2J\\x00" in finished.stdout
    assert "<script>document.title" not in (folder / "r.html").read_text()
    suite = ElementTree.parse(folder / "r.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("2", "3")
    assert any("<script>" in failure.get("message") for failure in suite.iter("failure"))


def test_pytest_collects_each_check_as_a_test(environment, tmp_path):
    selection = [
        "--opdock-plugin",
        "acme",
        "-k",
        "(right or wide_rows) and cpu and (values or shapes)",
    ]
    done = run(
        [sys.executable, "-m", "pytest", "-n", "2", "-rA", *selection],
        env=environment,
        cwd=tmp_path,
    )
    assert "PASSED opdock::Scale/right/cpu/float32/values" in done.stdout
    assert "FAILED opdock::Scale/wide_rows/cpu/float32/values" in done.stdout
    assert "gradients" not in done.stdout and done.returncode == 1


def test_a_saved_model_that_only_this_process_could_run_is_no_pass(environment):
    kernels = ("--kernel", "calls_python", "--kernel", "right", "--device", "cpu")
    done = run(command(*kernels, "--check", "modes.saved_model", "-j", 1), env=environment)
    assert "1 passed, 0 failed, 1 skipped" in done.stdout and "calls Python" in done.stdout


def test_ctrl_c_leaves_no_process_behind(environment):
    parent = psutil.Popen(
        command("--kernel", "hangs", "-j", 2), env=environment, stderr=subprocess.PIPE
    )
    deadline = time.monotonic() + 120
    while len(family := parent.children(recursive=True)) < 3 and time.monotonic() < deadline:
        time.sleep(0.1)
    parent.send_signal(signal.SIGINT)
    assert b"Traceback" not in parent.communicate(timeout=30)[1]
    _, alive = psutil.wait_procs(family, timeout=10)
    assert (len(family), parent.returncode) == (3, 130)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_broken_plugin_fails_a_run_that_is_otherwise_green(install_plugin):
    environment = install_plugin(
        "typo", "import opdock\n@opdock.hookimpl\ndef opdock_kernel(): ..."
    )
    done = run(
        command("--op", "GRUBlockCell", "--check", "values.repeat", "-j", 1), env=environment
    )
    assert done.returncode == 1
    assert "2 passed, 0 failed" in done.stdout and "plugin typo is broken" in done.stdout


def test_an_op_with_no_reference_cannot_be_judged():
    done = run(command("--op", "MatMul"))
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("opdock: MatMul has no reference, so it cannot be judged")


def test_a_report_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    done = run(command("--json", tmp_path / "missing" / "r.json"), timeout=20)
    assert done.returncode == 2 and "cannot write" in done.stderr


def test_kernels_that_tensorflow_has_on_another_device_type_are_judged(monkeypatch):
    """XLA_CPU stands in for a vendor's type: opdock has no backend for it."""
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_enable_xla_devices")
    ops = ["ResourceApplyGradientDescent", "BlockLSTM"]
    report = conform(op=ops, kernel="native", device="/XLA_CPU:0", check="value?", jobs=1)
    statuses = {(r.op, r.backend, r.status) for r in report.results if r.dtype == "float32"}
    assert statuses == {(ops[0], "xla_cpu", "passed"), (ops[1], "xla_cpu", "skipped")}


def test_a_closure_is_judged_with_no_packaging_and_one_seed_gives_one_result():
    portable = opdock.default_registry().resolve("GRUBlockCell").fn

    def stretched(**inputs):
        *gates, h = portable(**inputs)
        return *gates, h * 1.01

    def failures():
        kernel = opdock.Kernel("GRUBlockCell", stretched, name="mine", dtypes=("float32",))
        with pytest.raises(
            ConformanceError, match="GRUBlockCell/mine/cpu/float32/values"
        ) as raised:
            check_kernel(kernel, check=["values", "gradients"], jobs=1, seed=3)
        return {result.check: result.message for result in raised.value.report.failures}

    first = failures()
    assert first.keys() == {"values", "values.repeat", "gradients.h"}
    assert first == failures()


def test_a_kernel_may_guard_a_division_by_an_exact_zero():
    class Reciprocal(opdock.Op):
        class Inputs(opdock.Tensors):
            x: Annotated[opdock.Tensor, opdock.Shape("size")]

        class Outputs(opdock.Tensors):
            y: Annotated[opdock.Tensor, opdock.Shape("size")]
            spare: Annotated[opdock.Tensor, opdock.Shape("")]

        call = opdock.Call(Inputs, Outputs)

    def guarded(x):
        import tensorflow as tf

        return tf.math.reciprocal_no_nan(x), tf.zeros([])

    spec = opdock.OpSpec(Reciprocal, reference=lambda x: (1 / x, np.ma.masked_array(0.0, True)))
    kernel = opdock.Kernel(Reciprocal, guarded, name="mine", dtypes=("float32",))
    assert check_kernel(kernel, spec, check="value?", jobs=1).summary() == "1 passed, 0 failed"
