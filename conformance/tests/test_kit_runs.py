"""The kit end to end, on kernels of one small op that go wrong in different ways.

Most runs start in this process, so that they share one import of TensorFlow for their workers.
"""

import importlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import opdock
import opdock.cli
from opdock_conformance import ConformanceError, Report, check_kernel, commands, conform
from opdock_conformance.errors import UsageError
from opdock_conformance.options import Options, flags
from opdock_conformance.runner import Run
from opdock_conformance.workers import process
from opdock_conformance.workers.output import last_lines
from opdock_conformance.workers.pool import Pool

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

def dies_of_a_realtime_signal(x, factor, mode):
    os.kill(os.getpid(), signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR1)

def forks_and_aborts(x, factor, mode):
    if os.fork() == 0:
        time.sleep(1000)
    os.abort()

def prints_and_exits(x, factor, mode):
    for _ in range(300):
        print("chatter " * 10_000)
    print("last words")
    os._exit(7)

def names_a_file(x, factor, mode):
    raise OSError(os.fsdecode(b"caf\\xe9.bin") + " is missing")

def crashes_if_negative(x, factor, mode):
    return x * factor if factor > 0 else os.abort()

def crashes_if_negative_and_is_wrong(x, factor, mode):
    return crashes_if_negative(x, factor, mode) + (x.shape[1] == 1)

def is_wrong_and_then_crashes(x, factor, mode, calls=[]):
    calls.append(x)
    return x * factor + 1 if len(calls) == 1 else os.abort()

def kills_the_server(x, factor, mode):
    os.kill(os.getppid(), signal.SIGKILL)
    os.abort()

def refuses(x, factor, mode):
    raise opdock.UnsupportedError("not written yet")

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
        for fn in (
            right, wide_rows, segfaults, hangs, hoards, shouts, calls_python, names_a_file,
            dies_of_a_realtime_signal, forks_and_aborts, prints_and_exits,
            crashes_if_negative, crashes_if_negative_and_is_wrong, kills_the_server,
            is_wrong_and_then_crashes, refuses,
        )
    ]
"""


CRASHING = [
    "segfaults",
    "hoards",
    "dies_of_a_realtime_signal",
    "forks_and_aborts",
    "prints_and_exits",
]
FAILING = ["wide_rows", "shouts", "names_a_file"]
PASSING = ["loose", "right", "calls_python"]
RIGHT_VALUES = ("--kernel", "right", "--check", "values$")


@pytest.fixture(scope="module")
def environment(install_plugin):
    return install_plugin("acme", PLUGIN)


@pytest.fixture
def acme(environment, monkeypatch):
    """Installs the plugin for workers, which get this process's sys.path."""
    opdock.default_registry()  # This process's own registry stays without it.
    monkeypatch.syspath_prepend(environment["PYTHONPATH"])


@pytest.fixture
def command(acme, capfd, monkeypatch, tmp_path):
    """Runs `opdock conform` with one worker, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opdock", "conform", "-j", "1", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            opdock.cli.main()
        stdout, stderr = capfd.readouterr()
        return SimpleNamespace(code=raised.value.code, stdout=stdout, stderr=stderr)

    return run


@pytest.fixture
def run_pytest(acme, capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = pytest.main(["-rA", "-s", "-p", "no:cacheprovider", *arguments])
        return SimpleNamespace(code=code, stdout="".join(capfd.readouterr()))

    return run


@pytest.fixture(scope="module")
def memo():
    return {}


@pytest.fixture
def finished(memo, command, tmp_path):
    """One run of most of the kernels, which several tests read."""
    if not memo:
        kernels = [f"--kernel={name}" for name in (*PASSING, *FAILING, *CRASHING)]
        files = ("--json", "r.json", "--junit", "r.xml", "--html", "r.html", "--scripts", "scripts")
        done = command("--check", "values$", *kernels, *files, "--memory", 1.2, "-j", 2)
        assert done.code == 1, done.stderr
        report = Report.load(tmp_path / "r.json")
        results = {result.kernel: result for result in report.results if result.backend == "cpu"}
        memo.update(stdout=done.stdout, folder=tmp_path, report=report, results=results)
    return SimpleNamespace(**memo)


def expected_toml(kernel, **fields):
    lines = [f"{name} = {value}" for name, value in fields.items()]
    names = f'op = "Scale"\nkernel = "{kernel}"\ncheck = "values"\nreason = "Known."'
    return "\n".join(["[[expected]]", names, *lines, ""])


def test_a_dead_worker_costs_one_result_and_the_run_goes_on(finished):
    assert {kernel: result.status for kernel, result in finished.results.items()} == {
        **dict.fromkeys(PASSING, "passed"),
        **dict.fromkeys(FAILING, "failed"),
        **dict.fromkeys(CRASHING, "crashed"),
    }


def test_a_crash_says_how_the_worker_died(finished):
    messages = {kernel: result.message for kernel, result in finished.results.items()}
    assert "SIGSEGV" in messages["segfaults"] and "in segfaults" in messages["segfaults"]
    assert "memory" in messages["hoards"]
    assert "died with sig" in messages["dies_of_a_realtime_signal"].lower()
    assert "SIGABRT" in messages["forks_and_aborts"]
    assert messages["prints_and_exits"].startswith("the process died with exit code 7")
    assert messages["prints_and_exits"].endswith("last words")
    assert all(len(messages[kernel]) < 1500 and "\0" not in messages[kernel] for kernel in CRASHING)


def test_a_long_output_is_cut_between_lines():
    lines = [f"line {number} " + "x" * 70 for number in range(100)]
    shown = last_lines("\n".join(lines).encode()).splitlines()
    assert 5 < len(shown) < 100 and shown == lines[-len(shown) :]


def test_a_long_stack_does_not_hide_the_check_that_failed():
    output = "F0000 00:00:17.1 83 tensor.h:887] Check failed: a == b\n" + "  @ 0x7f frame\n" * 200
    assert last_lines(output.encode()).startswith("tensor.h:887] Check failed: a == b\n")


def test_a_kernel_that_hangs_is_stopped(acme):
    (result,) = conform(kernel="hangs", check="values$", device="cpu", timeout=1, jobs=1).results
    assert result.status == "crashed" and "hung" in result.message
    assert result.seconds > 1  # The lost worker's time counts.


def test_a_failure_is_shrunk_to_the_smallest_case(finished):
    detail = finished.results["wide_rows"].detail
    assert (detail.attrs, detail.shapes) == ({"factor": "-3.0"}, {"x": "(1, 3)"})
    assert float(detail.worst.got) == pytest.approx(float(detail.worst.expected) * 2 / 3)


def test_a_failures_script_fails_the_same_way(finished, monkeypatch):
    registry = opdock.Registry([importlib.import_module("acme_plugin")])
    monkeypatch.setattr(opdock, "default_registry", lambda: registry)
    with pytest.raises(AssertionError) as raised:
        runpy.run_path(finished.folder / "scripts" / "Scale_wide_rows_cpu_float32_values.py")
    assert finished.results["wide_rows"].message in str(raised.value)


def test_the_report_says_what_was_not_proved(finished):
    report = json.loads((finished.folder / "r.json").read_text())
    assert {(r["status"], r["message"]) for r in report["results"] if r["backend"] == "tpu"} == {
        ("skipped", "there is no TPU device here")
    }
    never_drawn = {"op": "Scale", "kernel": "right", "attribute": "mode", "values": ["'cube'"]}
    assert never_drawn in report["unexercised"]
    assert "Scale loose float32: rtol 0.5, atol 0.25" in finished.stdout
    assert "tpu is skipped for 10 kernels: there is no TPU device here" in finished.stdout
    assert "--scripts FOLDER" not in finished.stdout
    assert finished.stdout.endswith("3 passed, 3 failed, 5 crashed\n")


def test_the_report_records_what_a_verdict_depends_on(finished):
    environment = finished.report.environment
    # There is no second CPU if a plugin's import started TensorFlow's runtime before the fork.
    assert "CPU:1" in environment["devices"]
    assert environment["onednn"] in ("on", "off")
    assert {"xla_flags", "instruction_sets", "device_plugins"} <= environment.keys()
    assert finished.results["right"].seconds > 0


def test_a_plugins_text_stays_text(finished):
    assert "[bold] \\x1b[2J\\x00" in finished.stdout
    assert "caf\\udce9.bin is missing" in finished.results["names_a_file"].message
    assert "<script>document.title" not in (finished.folder / "r.html").read_text()
    suite = ElementTree.parse(finished.folder / "r.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("3", "5")
    assert any("<script>" in failure.get("message") for failure in suite.iter("failure"))


@pytest.mark.slow
def test_a_known_crash_hides_no_other_fault(command, tmp_path):
    kernels = ["crashes_if_negative", "crashes_if_negative_and_is_wrong", "segfaults"]
    narrow = expected_toml("*", message='"SIGABRT"', attrs="{ factor = -3.0 }")
    (tmp_path / "known.toml").write_text(narrow)
    report = conform(
        kernel=kernels, check="values$", device="cpu", expected_failures="known.toml", jobs=1
    )
    statuses = {result.kernel: result.status for result in report.results}
    assert statuses == dict(zip(kernels, ["xfailed", "failed", "crashed"], strict=True))


def test_a_crash_hides_no_wrong_value(command):
    kernel = "crashes_if_negative_and_is_wrong"
    (result,) = conform(kernel=kernel, check="values$", device="cpu", jobs=1).results
    assert [finding.severity for finding in result.findings] == ["crash", "wrong"]


def test_a_crash_while_shrinking_hides_no_failure(command):
    (result,) = conform(kernel="is_wrong_and_then_crashes", check="values$", device="cpu").results
    assert [finding.severity for finding in result.findings] == ["crash", "wrong"]
    assert result.other_faults[0].detail.worst is not None
    assert "a smaller case crashed: the process died with SIGABRT" in result.message


def test_a_vendors_tolerance_is_used_and_shown(command, tmp_path):
    table = 'op = "Sc*"\ndtype = "float32"\nrtol = 0.5\natol = 0\nreason = "Rough."'
    (tmp_path / "vendor.toml").write_text(f"[[tolerance]]\n{table}")
    selection = ("--kernel", "wide_rows", "--check", "values$", "--dtype", "float32")
    done = command(*selection, "--expected-failures", "vendor.toml")
    assert done.code == 0
    assert "Sc* float32: rtol 0.5, atol 0, used by 1 check. Rough." in done.stdout


def test_an_update_makes_a_failing_run_green(command):
    selection = ("--kernel", "wide_rows", "--check", "values$", "--expected-failures", "known.toml")
    assert command(*selection, "--update-expected").code == 0
    done = command(*selection)
    assert done.code == 0 and "1 xfailed" in done.stdout


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is always full")
def test_a_full_disk_costs_only_that_report(command, tmp_path):
    done = command(*RIGHT_VALUES, "--json", "/dev/full", "--junit", "r.xml")
    assert done.code == 2 and "opdock: cannot write /dev/full" in done.stderr
    assert "1 passed, 0 failed" in done.stdout and (tmp_path / "r.xml").exists()


def test_json_on_standard_output_is_not_mixed_with_the_table(command):
    done = command(*RIGHT_VALUES, "--json", "/dev/stdout")
    assert json.loads(done.stdout)["format"] == 1 and "1 passed, 0 failed" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--json", "missing/r.json"), "cannot write"),
        (("--scripts", "file/scripts"), "cannot write"),
        (("--json", "r", "--html", "r"), "two different files"),
        (("--json", "file", "--expected-failures", "file"), "two different files"),
        (("--update-expected",), "needs --expected-failures"),
        (("--baseline", "file"), "no conformance report"),
        (("--timeout", "nan"), "timeout is 'nan', expected greater than 0"),
        (("--shard", "3/2"), "expected I/N"),
        (("--shard", "0/2"), "expected I/N"),
        (("--resume", "file"), "no conformance report"),
        (("--resume", "file", "--html", "link"), "two different files"),
        (("--device", ""), "device is ''"),
        (("--baseline", "file", "--json", "./file"), "two different files"),
        (("--baseline", "file", "--html", "link"), "two different files"),
        (("--model", ".", "--junit", "file"), "in the model's folder"),
    ],
)
def test_bad_options_are_refused_before_the_run(command, tmp_path, monkeypatch, arguments, message):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("file")
    monkeypatch.delattr(Pool, "__init__")
    done = command(*arguments)
    assert done.code == 2 and message in done.stderr


def test_a_baseline_shows_a_lost_kernel(command, tmp_path):
    assert command(*RIGHT_VALUES, "--json", "old.json").code == 0
    assert command(*RIGHT_VALUES, "--baseline", "old.json", "--json", "new.json").code == 0
    old = (tmp_path / "old.json").read_text()
    (tmp_path / "old.json").write_text(old.replace("float32", "float16"))
    done = command(*RIGHT_VALUES, "--baseline", "old.json")
    assert done.code == 1 and "no longer exist: 1 in float16" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--kernel", "calls_python", "--check", "modes.saved_model"), "nothing was tested: its"),
        (("--kernel", "right", "--check", "inputs.dtypes"), "only opdock's own validation ran"),
        (("--kernel", "refuses"), "nothing was tested: its checks were skipped (not written"),
        (("--kernel", "refuses", *RIGHT_VALUES), "nothing was tested of --kernel refuses"),
    ],
)
def test_a_run_that_did_not_test_what_it_was_asked_to_exits_with_2(command, arguments, message):
    done = command(*arguments, "--json", "r.json")
    assert done.code == 2 and message in done.stdout and not Report.load("r.json").ok


def test_check_kernel_raises_for_a_kernel_that_refuses_every_call():
    def refuse(**inputs):
        raise opdock.UnsupportedError("not written yet")

    kernel = opdock.Kernel("GRUBlockCell", refuse, name="mine", dtypes=("float32",))
    with pytest.raises(ConformanceError, match=r"0 passed(?s:.*)nothing was tested"):
        check_kernel(kernel, check=["inputs", "values$"], jobs=1)


def test_pytest_does_not_pass_a_run_that_tested_nothing(run_pytest):
    done = run_pytest("--opdock-kernel", "refuses", "--opdock-check", "values$")
    assert done.code == pytest.ExitCode.NO_TESTS_COLLECTED and "nothing was tested" in done.stdout


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({"plugin": "acme", "op": ["Scale", "MatMul"]}, "--op MatMul"),
        ({"plugin": ["acme", "lstm"], "op": "Scale"}, "--plugin lstm"),
        ({"op": ["Scale", "Abs"], "kernel": "right"}, "--op Abs"),
        ({"op": "Abs", "dtype": ["float32", "float16"], "check": "placement"}, "--dtype float16"),
        ({"op": "Abs", "dtype": "int32", "check": ["values", "gradients"]}, "--check gradients"),
        ({"op": "Abs", "kernel": ["native", "xla"], "check": "state"}, "--kernel xla"),
    ],
)
def test_every_value_of_a_filter_must_select_something(acme, options, value):
    with pytest.raises(UsageError, match=f"{value} selects no check"):
        conform(**options, jobs=1)


def test_a_slow_reference_is_no_hang_of_the_kernel():
    spec = opdock.OpSpec("Neg", reference=lambda x: time.sleep(1000), samples=[{"x": [1.0]}])
    kernel = opdock.Kernel("Neg", lambda x: -x, name="mine", dtypes=("float32",))
    with pytest.raises(ConformanceError, match="in the reference, and not in the kernel") as raised:
        check_kernel(kernel, spec, check="values$", timeout=1, jobs=1)
    assert [(r.status, r.kit_error) for r in raised.value.report.results] == [("failed", True)]


def test_a_death_after_the_kernel_accepted_a_mistake_is_the_kernels(plugin_of):
    def reference(x, y):
        return x + y if x.shape == y.shape else os.abort()

    spec = opdock.OpSpec("AddV2", reference=reference, samples=[{"x": [1.0, 2.0], "y": [3.0, 4.0]}])
    plugins = [plugin_of(specs=[spec])]
    report = conform(plugin="Plugin", extra_plugins=plugins, check="inputs.raw", jobs=1)
    ran = [result for result in report.results if result.status != "skipped"]
    assert [(result.status, result.kit_error) for result in ran] == [("crashed", False)]


def test_mistakes_end_only_at_a_record_that_covers_all_that_they_can_show():
    ops = ["LSTMBlockCell", "ResourceApplyAdadelta"]  # The second one's has a condition.
    report = conform(op=ops, kernel="native", check="inputs.raw", jobs=1)
    ran = {result.op: result for result in report.results if result.status != "skipped"}
    assert [ran[op].status for op in ops] == ["xfailed", "xfailed"]
    assert ran[ops[0]].cases == 1 and ran[ops[1]].cases > 100


def test_only_the_scripts_hold_a_local_kernel_and_large_inputs(tmp_path, capfd):
    secret = "s3cret" * 20

    def kernel(x):
        return -x if x.shape.num_elements() < 6000 or not secret else x

    files = {name: tmp_path / f"report.{name}" for name in ("json", "junit", "html")}
    with pytest.raises(ConformanceError) as raised:
        mine = opdock.Kernel("Neg", kernel, name="mine", dtypes=("bfloat16",))
        check_kernel(mine, check="values.long", scripts=tmp_path / "scripts", jobs=1, **files)
    assert not any("pickle" in path.read_text() for path in files.values())
    (failure,) = raised.value.report.failures
    with pytest.raises(UsageError, match="does not hold the kernel"):
        exec(failure.detail.script, {})

    inputs, script = sorted((tmp_path / "scripts").iterdir())
    assert (inputs.suffix, script.stem) == (".npz", inputs.stem)
    with pytest.raises(AssertionError, match=re.escape(failure.message.partition(": error")[0])):
        runpy.run_path(script)


def test_a_worker_that_has_grown_is_replaced(acme, monkeypatch):
    started = []
    start = process.Worker.__init__
    monkeypatch.setattr(process.Worker, "__init__", lambda *a: started.append(1) or start(*a))
    monkeypatch.setattr(process, "MAX_GROWTH_BYTES", -(2**30))
    report = conform(kernel=["right", "loose"], check="values$", device="cpu", jobs=1)
    assert (report.summary(), len(started)) == ("2 passed, 0 failed", 2)


def test_the_command_python_and_pytest_take_the_same_options(pytestconfig):
    names = flags().keys()
    assert {option.name for option in commands.conform.params} == names
    with pytest.raises(UsageError, match=r"no such option.*update_expected"):
        conform(update=True)
    assert all(hasattr(pytestconfig.option, f"opdock_{name}") for name in names - {"jobs"})


def test_pytest_collects_each_check_as_a_test(run_pytest, tmp_path):
    selection = "(right or wide_rows) and cpu and values and not values."
    done = run_pytest("--opdock-plugin", "acme", "-k", selection, "--opdock-json", "r.json")
    assert "PASSED opdock::Scale/right/cpu/float32/values" in done.stdout
    assert "FAILED opdock::Scale/wide_rows/cpu/float32/values" in done.stdout
    assert "gradients" not in done.stdout and done.code == 1
    assert Report.load(tmp_path / "r.json").summary() == "1 passed, 1 failed"


def test_a_failures_id_can_be_passed_back_to_pytest(run_pytest, tmp_path):
    (tmp_path / "test_other.py").write_text("def test_other(): pass")
    done = run_pytest("opdock::Scale/wide_rows/cpu/float32/values")
    assert done.code == 1 and "= 1 failed in" in done.stdout


def test_a_device_alone_collects_its_checks(run_pytest):
    done = run_pytest("--opdock-device", "cpu", "--collect-only", "-q", "-k", "wide_rows")
    assert "opdock::Scale/wide_rows/cpu/float32/values" in done.stdout


@pytest.mark.slow
def test_xdist_shares_out_the_checks_and_writes_the_files(environment, command, tmp_path):
    ids = [f"opdock::Scale/{kernel}/cpu/float32/values" for kernel in ("right", "wide_rows")]
    files = ["--opdock-json=r.json", "--opdock-html=r.html", "--opdock-scripts=scripts"]
    arguments = [sys.executable, "-m", "pytest", "-n", "2", "-rA", *files, *ids]
    done = subprocess.run(arguments, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert f"PASSED {ids[0]}" in done.stdout and f"FAILED {ids[1]}" in done.stdout
    assert done.returncode == 1 and "WRONG  Scale on wide_rows" in done.stdout
    report = Report.load(tmp_path / "r.json")
    assert (report.summary(), report.partial, report.shard) == ("1 passed, 1 failed", False, None)
    assert (tmp_path / "r.html").exists()
    assert (tmp_path / "scripts" / "Scale_wide_rows_cpu_float32_values.py").exists()


SPLIT = ("--kernel=right", "--kernel=wide_rows", "--check=values", "--check=shapes")


def timeless(path):
    report = json.loads(Path(path).read_text())
    results = re.sub(r'"seconds": [\d.]+', "", json.dumps(report["results"], indent=0))
    return {**report, "results": results, "date": None, "notes": None}


def test_merged_shards_and_a_resumed_run_are_the_whole_run(command, tmp_path):
    assert command(*SPLIT, "--json", "whole.json").code == 1
    shards = [f"{index}.json" for index in (3, 1, 2)]
    for name in shards:
        command(*SPLIT, "--shard", f"{name[0]}/3", "--json", name)
    sizes = [len(Report.load(name).results) for name in shards]
    assert max(sizes) - min(sizes) <= 1
    assert CliRunner().invoke(commands.report, [*shards, "--json", "all.json"]).exit_code == 1
    assert timeless("all.json") == timeless("whole.json")

    kept = {r.id: r.seconds for r in Report.load("1.json").results if r.status == "passed"}
    assert command(*SPLIT, "--resume", "1.json", "--json", "1.json").code == 1
    assert timeless("1.json") == timeless("whole.json")
    assert kept and kept.items() <= {r.id: r.seconds for r in Report.load("1.json").results}.items()

    before = Path("1.json").read_text()
    done = command(*RIGHT_VALUES, "--resume", "1.json", "--json", "1.json")
    assert done.code == 2 and "would lose" in done.stderr
    done = command(*SPLIT, "--resume", "1.json", "--json", "1.json", "--seed", 1)
    assert done.code == 2 and "differ in seed (0 and 1)" in done.stderr
    assert Path("1.json").read_text() == before


def test_an_interrupted_resume_keeps_the_old_failures(command, monkeypatch):
    selection = (*RIGHT_VALUES, "--kernel=wide_rows", "--json", "r.json")
    assert "--scripts FOLDER" in command(*selection).stdout
    monkeypatch.setattr(Pool, "run", lambda *_: signal.default_int_handler(0, 0))
    assert command(*selection, "--resume", "r.json").code == 130
    report = Report.load("r.json")
    assert report.partial and report.summary().startswith("1 passed, 1 failed")


def test_an_interrupted_resume_keeps_no_pass_under_another_tolerance(command, monkeypatch):
    loose = '[[tolerance]]\nop = "Scale"\ndtype = "*"\nrtol = 0.5\natol = 0.5\n'
    Path("loose.toml").write_text(loose)
    assert command(*RIGHT_VALUES, "--expected-failures=loose.toml", "--json=r.json").code == 0
    monkeypatch.setattr(Pool, "run", lambda *_: signal.default_int_handler(0, 0))
    assert command(*RIGHT_VALUES, "--resume=r.json", "--json=r.json").code == 130
    report = Report.load("r.json")
    assert report.partial and report.summary() == "0 passed, 0 failed, 2 skipped"


def test_a_shard_need_not_test_every_kernel_but_the_whole_run_must(command):
    selection = ("--kernel=refuses", "--kernel=right", "--check=values$", "--device=cpu")
    codes = [command(*selection, "--shard", f"{i}/2", "--json", f"{i}.json").code for i in (1, 2)]
    assert sorted(codes) == [0, 2]
    done = CliRunner().invoke(commands.report, ["1.json", "2.json"])
    assert done.exit_code == 2 and "nothing was tested of --kernel refuses" in done.stdout
    assert "in this shard" not in done.stdout


def test_a_saved_model_that_only_this_process_could_run_is_no_pass(command):
    kernels = ("--kernel", "calls_python", "--kernel", "right", "--device", "cpu")
    done = command(*kernels, "--check", "modes.saved_model")
    assert "1 passed, 0 failed, 1 skipped" in done.stdout and "calls Python" in done.stdout


def test_ctrl_c_leaves_no_process_behind(environment):
    # A shell starts a background job with SIGINT ignored, and children inherit that.
    program = """if True:
        import atexit, signal, sys, opdock.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        atexit.register(lambda: print("tensorflow" in sys.modules))
        opdock.cli.main()
    """
    parent = psutil.Popen(
        [sys.executable, "-c", program, "conform", "--kernel", "hangs", "-j", "2"],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )

    def server_and_workers():
        return [c for child in parent.children() for c in (child, *child.children())]

    deadline = time.monotonic() + 120
    while len(family := server_and_workers()) < 3 and time.monotonic() < deadline:
        time.sleep(0.1)
    parent.send_signal(signal.SIGINT)
    has_tensorflow, stderr = parent.communicate(timeout=30)
    assert b"Traceback" not in stderr and has_tensorflow.endswith(b"False\n")
    _, alive = psutil.wait_procs(family, timeout=10)
    assert (len(family), parent.returncode) == (3, 130)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_writes_a_partial_report(command, monkeypatch, tmp_path, number):
    results = Run.results

    def interrupted(run, tasks):
        yield next(results(run, tasks))
        signal.raise_signal(number) if number == signal.SIGTERM else signal.default_int_handler(
            0, 0
        )

    monkeypatch.setattr(Run, "results", interrupted)
    files = ("--json", "r.json", "--junit", "r.xml", "--expected-failures", "new.toml")
    done = command("--kernel", "right", "--device", "cpu", *files, "--update-expected")
    assert done.code == 128 + number and "interrupted after 1 of" in done.stdout
    report = Report.load(tmp_path / "r.json")
    assert (report.partial, report.ok, report.summary()) == (True, False, "1 passed, 0 failed")
    assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") != "0"
    assert not (tmp_path / "new.toml").exists()


def test_a_broken_plugin_fails_a_run_that_is_otherwise_green(install_plugin, command, monkeypatch):
    source = "import opdock\n@opdock.hookimpl\ndef opdock_kernel(): ..."
    monkeypatch.syspath_prepend(install_plugin("typo", source)["PYTHONPATH"])
    done = command(*RIGHT_VALUES)
    assert done.code == 1
    assert "1 passed, 0 failed" in done.stdout and "plugin typo is broken" in done.stdout


def test_an_op_with_no_reference_cannot_be_judged(command):
    done = command("--op", "DecodeJpeg")
    assert (done.code, done.stdout) == (2, "")
    assert done.stderr.startswith("opdock: DecodeJpeg has no reference, so it cannot be judged")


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
            check_kernel(kernel, check=["values$", "gradients.?"], jobs=1, seed=3)
        return {result.check: result.message for result in raised.value.report.failures}

    first = failures()
    assert first.keys() == {"values", "gradients.h"}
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
    assert check_kernel(kernel, spec, check="values$", jobs=1).summary() == "1 passed, 0 failed"


@pytest.mark.slow
def test_a_run_outlives_the_process_that_starts_its_workers(acme):
    options = Options(kernel=("right", "kills_the_server"), check="values$", device="cpu", jobs=1)
    with Run(options) as run:
        right, fatal = run.plan.tasks
        assert [result.status for result in run.results([fatal, right])] == ["crashed", "passed"]


def test_spawned_workers_judge_tensorflows_kernels_on_another_device_type(monkeypatch):
    """XLA_CPU plays a vendor's type: opdock has no backend for it."""
    monkeypatch.setenv("TF_XLA_FLAGS", "--tf_xla_enable_xla_devices")
    ops = ["ResourceApplyGradientDescent", "BlockLSTM"]
    report = conform(
        op=ops, kernel="native", device="/XLA_CPU:0", check="values$", jobs=1, start_method="spawn"
    )
    statuses = {(r.op, r.backend, r.status) for r in report.results if r.dtype == "float32"}
    assert statuses == {(ops[0], "xla_cpu", "passed"), (ops[1], "xla_cpu", "skipped")}
    assert report.environment["xla_flags"].startswith("--tf_xla_enable_xla_devices")


@pytest.mark.slow
def test_a_device_plugin_starts_in_the_worker_and_with_memory_growth(mock_device, monkeypatch):
    for name, value in mock_device("XPU").items():
        monkeypatch.setenv(name, value)

    def describes_its_process(**inputs):
        import tensorflow as tf

        (xpu,) = tf.config.list_physical_devices("XPU")
        libraries = [region.path for region in psutil.Process().parent().memory_maps()]
        before_fork = any("mock_device" in path for path in libraries)
        raise ValueError(f"growth {tf.config.experimental.get_memory_growth(xpu)}, {before_fork=}")

    kernel = opdock.Kernel("GRUBlockCell", describes_its_process, name="mine", dtypes=("float32",))
    with pytest.raises(ConformanceError, match="growth True, before_fork=False") as raised:
        check_kernel(kernel, check="values$", jobs=1)
    assert raised.value.report.environment["device_plugins"].startswith("mock_device")
