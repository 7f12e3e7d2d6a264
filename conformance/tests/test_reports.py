"""What reports and the scoreboard show, from results that are made up here."""

import json
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from pydantic import ValidationError

from opdock.extend.testing import Request
from opdock_conformance import Report, Result, commands
from opdock_conformance.errors import UsageError
from opdock_conformance.expected.baseline import Baseline
from opdock_conformance.messages import Assignment, Evidence, Plan, Setup
from opdock_conformance.options import Options
from opdock_conformance.reports import junit, notes, terminal
from opdock_conformance.reports.scoreboard import board
from opdock_conformance.results import DeclaredTolerance, Detail, Task
from opdock_conformance.sampling.cases import Case
from opdock_conformance.scripts.writing import ScriptFolder
from opdock_conformance.workers import launcher
from opdock_conformance.workers.output import last_lines
from opdock_conformance.workers.schedule import Schedule

MARKUP = "</script></pre><img src=x onerror=\"document.title='owned'\">"
DETAIL = Detail(attrs={}, shapes={"x": "(1,)"}, script="reproduce(op='FloorDiv')")


def result(status, op="Abs", check="values", dtype="float32", **fields):
    fields = {"kernel": "native", "backend": "cpu", "device": "/CPU:0", **fields}
    result_id = "/".join([op, fields["kernel"], fields["backend"], dtype, check])
    names = {"id": result_id, "plugin": "standard", "op": op, "dtype": dtype, "check": check}
    return Result(**names, status=status, **fields)


def unsupported(**fields):
    return result("skipped", unsupported=True, message="no kernel", **fields)


def report(*results, **fields):
    return Report(environment={"tensorflow": "2.22.0"}, results=list(results), **fields)


def plan_of(*tasks, **fields):
    return Plan(list(tasks), {}, **fields)


def saved(path, *results, **fields):
    path.parent.mkdir(exist_ok=True)
    path.write_text(report(*results, **fields).model_dump_json())
    return path


def large_report():
    """300 ops in 3 families. Every tenth op fails in each of its 12 checks."""
    return report(
        *(
            result(
                "failed" if number % 10 == 0 else "passed",
                f"Op{number}",
                check,
                dtype,
                op_family=f"family{number % 3}",
                message=MARKUP if number % 10 == 0 else "",
            )
            for number in range(300)
            for check in ("shapes", "values", "gradients.y")
            for dtype in ("float16", "float32", "float64", "int8")
        )
    )


def shown(report, capsys):
    terminal.show(report)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_cell_shows_all_of_its_counts(capsys):
    results = [result("passed"), result("xfailed", dtype="int8"), unsupported(dtype="bool")]
    assert "Abs native cpu 1 passed, 1 xfailed, 1 unsupported" in shown(report(*results), capsys)


def test_a_long_report_is_summed_up_by_family_and_names_every_failing_op(capsys):
    lines = shown(large_report(), capsys)
    assert lines[0] == "60 faults, worst first"
    assert "family0 native cpu 100 1080 120" in lines
    assert sum(line.startswith("WRONG") for line in lines) == terminal.MAX_FAULTS
    assert sum(line.startswith("wrong Op") for line in lines) == 60 - terminal.MAX_FAULTS


def three_faults():
    def failure(check, dtype, severity, needs, error):
        facts = {"severity": severity, "needs": needs, "relative_error": error}
        return result("failed", "Cos", check, dtype, failure="value", detail=DETAIL, **facts)

    return report(
        result("passed", "Cos", "shapes", ulps=1.25),
        failure("values", "float32", "inexact", "ordinary", 2e-6),
        failure("values", "float64", "inexact", "ordinary", 3e-13),
        failure("values.edges", "float32", "wrong", "extreme", 0.5),
        result("crashed", "Cos", "shapes.empty", message="SIGSEGV"),
    )


def test_the_terminal_leads_with_the_faults(capsys):
    lines = shown(three_faults(), capsys)
    assert [line for line in lines if "Cos on native" in line] == [
        "CRASH Cos on native: crash on empty inputs",
        "WRONG Cos on native: wrong values on extreme inputs",
        "INEXACT Cos on native: inexact values",
    ]
    assert lines[0] == "3 faults, worst first"
    assert "Relative error 0.5, on extreme inputs." in lines
    assert "2 results show it: values (float32, float64)." in lines
    assert "Cos native cpu 1 passed, 1 crashed 3 failed 1.25" in lines
    assert not any("--scripts" in line for line in lines)
    terminal.show(three_faults(), suggests_scripts=True)
    assert "--scripts FOLDER" in capsys.readouterr().out


def test_junit_leads_with_the_faults():
    suite = ElementTree.fromstring(junit.render(three_faults())).find("testsuite")
    outcomes = [outcome.get("message").split()[0] for case in suite[1:] for outcome in case]
    assert outcomes == ["CRASH", "WRONG", "INEXACT", "INEXACT"]
    assert suite[0][1].get("name") == "fault 2" and "extreme" in suite[0][1].get("value")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("5", "3", "1")


def test_the_notes_say_what_a_device_lacks():
    results = [
        result("passed"),
        unsupported(dtype="bfloat16"),
        unsupported(check="gradients.y"),
        *(unsupported(op="Qr", dtype=dtype) for dtype in ("float32", "float64")),
    ]
    assert notes.sections(report(*results)) == {
        "Unsupported": [
            "native on cpu lacks 1 op: Qr",
            "native on cpu lacks bfloat16 for 1 op: Abs",
            "native on cpu lacks some cases of 1 op: Abs",
        ]
    }


def test_the_notes_show_whatever_made_a_pass_easier():
    tolerances = [DeclaredTolerance("A*", "float32", 0.01, 0.0, "A fast path.")]
    passed = result(
        "passed", declared_tolerance=(0.01, 0), slack_elements=3, refused={"no NCHW": 1}
    )
    sections = notes.sections(report(passed, tolerances=tolerances, notes=["Qr was left out."]))
    assert list(sections.values()) == [
        ["Abs native: no NCHW"],
        ["A* float32: rtol 0.01, atol 0, used by 1 check. A fast path."],
        ["Abs native: 3 in float32"],
        ["Qr was left out."],
    ]


def test_each_reason_for_leaving_out_cases_is_listed_once():
    results = [
        result("passed", refused={"no NCHW": 4, "no groups": 1}),
        result("passed", op="Neg", refused={"no NCHW": 7}),
    ]
    (lines,) = notes.sections(report(*results)).values()
    assert lines == ["Abs native, Neg native: no NCHW", "Abs native: no groups"]


def test_a_log_gets_lines_of_progress(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "LOG_SECONDS", 0)
    assert list(terminal.track("ab", total=2)) == ["a", "b"]
    assert "Checked 1 of 2\n" in capsys.readouterr().err


def test_junit_has_times():
    results = [result("passed", seconds=0.25), result("failed", dtype="int8", seconds=1.5)]
    suite = ElementTree.fromstring(junit.render(report(*results))).find("testsuite")
    assert [case.get("time") for case in suite.iter("testcase")] == ["1.500", "0.250"]
    assert (suite.get("time"), suite.get("tests")) == ("1.750", "2")


def test_failures_whose_ids_differ_in_punctuation_get_a_script_each(tmp_path):
    folder = ScriptFolder(tmp_path / "new", None)
    for check in ("values.a", "values_a"):
        folder.write(Evidence(result("failed", check=check), Case(Request(0))), Setup(Options()))
    assert len(list((tmp_path / "new").iterdir())) == 2


@pytest.mark.parametrize("status", ["failed", "crashed", "xfailed", "skipped"])
def test_a_baseline_fails_whatever_no_longer_passes(tmp_path, status):
    path = saved(tmp_path / "old.json", result("passed"), result("failed", op="Qr"))
    baseline = Baseline(path, Options())
    assert baseline.missing_from(plan_of(result(status))) == []
    assert baseline.regressions([result("passed"), result(status, op="Qr")]) == []
    (problem,) = baseline.regressions([result(status)])
    assert f"are now {status}" in problem and "Abs/native/cpu/float32/values" in problem


def test_a_baseline_counts_only_what_the_run_selects(tmp_path):
    path = saved(tmp_path / "old.json", result("passed"), result("passed", op="Qr"))
    assert Baseline(path, Options(op="Abs")).missing_from(plan_of(result("passed"))) == []
    (lost,) = Baseline(path, Options()).missing_from(plan_of(result("passed")))
    assert "Qr/native/cpu that passed no longer exist" in lost
    elsewhere = [result("passed", backend="xpu")]
    (vacuous,) = Baseline(path, Options(device="xpu")).missing_from(plan_of(*elsewhere))
    assert "none of the checks" in vacuous
    with pytest.raises(UsageError, match="add --profile full"):
        Baseline(saved(tmp_path / "full.json", profile="full"), Options())


def test_a_baseline_covers_a_plugins_ops_on_a_runtime(tmp_path):
    kept, lost = (result("passed", op, kernel="xla").changed(plugin="runtimes") for op in "AB")
    options = Options(plugin="standard", kernel="xla")
    baseline = Baseline(saved(tmp_path / "old.json", kept, lost), options)
    (problem,) = baseline.missing_from(plan_of(kept, ops_of_plugins={"A", "B"}))
    assert "B/xla/cpu that passed no longer exist" in problem
    assert len(baseline.regressions([kept.changed(status="skipped")])) == 1


def test_a_partial_report_is_not_ok_and_is_no_baseline(tmp_path):
    path = saved(tmp_path / "old.json", result("passed"), partial=True)
    assert not Report.load(path).ok
    for read in (lambda: Baseline(path, Options()), lambda: board.read([path])):
        with pytest.raises(UsageError, match="partial report"):
            read()


def test_another_tools_file_is_refused_at_its_first_error(tmp_path):
    (path := tmp_path / "other.json").write_text(json.dumps({"results": [{}] * 1000}))
    with pytest.raises(UsageError, match="no conformance report"):
        Report.load(path)
    with pytest.raises(ValidationError) as raised:
        Report.model_validate_json(path.read_text())
    assert raised.value.error_count() < 20


def assignment(op, check="values", dtype="float32", kernel="native", **fields):
    names = {"op": op, "kernel": kernel, "backend": "cpu", "dtype": dtype, "check": check}
    return Assignment(Task(id="/".join(names.values()), plugin="acme", **names, **fields))


def test_a_search_for_races_waits_until_the_other_workers_are_idle():
    race, other = assignment("Abs", "values.threads", runs_alone=True), assignment("Qr")
    schedule = Schedule([race, other], workers=2)
    assert schedule.next_for(0) == other
    assert schedule.next_for(1, others_are_busy=True) is None
    assert schedule.next_for(0) == race


def test_a_worker_keeps_a_kernel_until_another_is_idle():
    def tasks(op, *dtypes):
        checks = ("shapes", "values")
        return [assignment(op, c, dtype) for dtype in dtypes for c in checks]

    short, long = tasks("Abs", "int8"), tasks("Qr", "float16", "float32", "float64")
    schedule = Schedule(short + long, workers=2)
    assert schedule.next_for(0) == long[0]
    assert [schedule.next_for(1) for _ in range(4)] == [*short, *long[4:]]
    assert [schedule.next_for(0) for _ in range(4)] == [*long[1:4], None]


def test_kernels_that_may_share_compiled_code_do_not_start_together():
    def task(op, kernel):
        return assignment(op, kernel=kernel)

    tasks = [task("LstmV1", "fused"), task("LstmV2", "fused"), task("LstmV1", "portable")]
    schedule = Schedule(tasks, workers=2)
    assert [schedule.next_for(worker) for worker in (0, 1, 0)] == [tasks[0], tasks[2], tasks[1]]


def test_a_device_plugin_is_never_started_before_a_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "Launcher", lambda start_method, environment: start_method)
    monkeypatch.setattr(launcher, "_idle", [])
    assert launcher.acquire("auto") == ("spawn" if sys.platform == "darwin" else "fork")
    (plugins := tmp_path / "site-packages" / "tensorflow-plugins").mkdir(parents=True)
    (plugins / "libacme.so").touch()
    monkeypatch.syspath_prepend(plugins.parent)
    assert (launcher.acquire("auto"), launcher.acquire("fork")) == ("spawn", "fork")


def test_a_sanitizers_report_is_shown_from_its_cause():
    output = b"noise\n==7==ERROR: AddressSanitizer: heap-buffer-overflow\n" + b"legend\n" * 999
    assert last_lines(output).startswith("ERROR: AddressSanitizer: heap-buffer-overflow")


@pytest.mark.parametrize(
    ("results", "verdict"),
    [
        ([result("passed"), result("xpassed", check="shapes")], "right"),
        ([result("passed"), unsupported(check="values.sizes")], "partial"),
        ([result("passed", refused={"only one input": 3})], "partial"),
        ([result("failed", severity="inexact"), result("xfailed", check="shapes")], "wrong"),
        ([result("passed"), result("failed", check="shapes", severity="error")], "error"),
        ([result("failed"), result("crashed", check="shapes.empty")], "crash"),
        ([unsupported(), result("passed", check="shapes.static")], "unsupported"),
        ([result("skipped")], "unjudged"),
        ([result("passed"), result("failed", check="values.long", kit_error=True)], "unjudged"),
    ],
)
def test_the_verdict_on_an_op_and_dtype(results, verdict):
    assert board.Score.of(results).verdict == verdict


@pytest.fixture
def scoreboard(tmp_path):
    absent = result("skipped", backend="gpu", device=None)
    cpu = [result("passed", op, dtype=t) for op in ("FloorDiv", "Log") for t in ("int8", "int16")]
    lite = [
        result("failed", "FloorDiv", dtype="int8", kernel="tflite", message=MARKUP, detail=DETAIL),
        unsupported(op="FloorDiv", dtype="int16", kernel="tflite"),
        result("xfailed", "Log", "values", "int8", kernel="tflite", severity="inexact"),
        result("crashed", "Log", "inputs.raw", "int8", kernel="tflite"),
    ]
    paths = saved(tmp_path / "cpu.json", *cpu, absent), saved(tmp_path / "lite.json", *lite, seed=1)
    arguments = [*map(str, paths), "--html", str(tmp_path / "board.html")]
    return CliRunner().invoke(commands.scoreboard, arguments, catch_exceptions=False)


def test_the_scoreboard_in_the_terminal(scoreboard):
    lines = [" ".join(line.split()) for line in scoreboard.stdout.splitlines()]
    assert scoreboard.exit_code == 0
    assert lines[:5] == [
        "op cpu lite dtypes",
        "FloorDiv right wrong int8",
        "FloorDiv right unsupported int16",
        "Log right inexact* int8",
        "Log right - int16",
    ]
    assert {"right 4 0", "wrong 0 1", "not judged 0 1", "crash not run 1"} <= set(lines)
    assert "The reports differ in seed (0, 1)." in lines


def test_columns_are_compared_on_the_checks_that_all_had(tmp_path):
    more = [result("failed", check="values.long"), result("failed", check="gradients.y")]
    paths = [saved(tmp_path / "a.json", result("passed"), *more)]
    paths += [
        saved(tmp_path / "b.json", result("passed")),
        saved(tmp_path / "c.json", unsupported()),
    ]
    scores = board.read(paths)
    assert scores.totals("shared")["right"] == ["1", "1", "0"]
    assert scores.totals("gradients")["wrong"] == ["1", "not run", "not run"]
    assert scores.totals("others")["wrong"] == ["1", "not run", "not run"]
    assert scores.implementations[0].cell("Abs", "float32").fails_elsewhere
    assert "mistakes" not in scores.aspects


def test_columns_have_different_names(tmp_path):
    two_kernels = saved(tmp_path / "a" / "r.json", result("passed"), result("passed", kernel="xla"))
    one_kernel = saved(tmp_path / "b" / "r.json", result("passed"))
    names = [each.name for each in board.read([two_kernels, one_kernel]).implementations]
    assert names == [f"{two_kernels}: native/cpu", f"{two_kernels}: xla/cpu", str(one_kernel)]
