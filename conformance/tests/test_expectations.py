import dataclasses
import runpy
from pathlib import Path

import pytest

from opdock import ExpectedFailure
from opdock_conformance import Report, Result
from opdock_conformance.expectations import Expectations, ExpectedFile
from opdock_conformance.results import Plan, Task, UsageError

STORED = Path(__file__).parent / "stored"
ENTRY = '[[expected]]\nop = "Block*"\nkernel = "acme"\ncheck = "gradients.*"\nreason = "Später."\n'


def task(check):
    names = {
        "op": "BlockLSTM",
        "kernel": "acme",
        "backend": "cpu",
        "dtype": "float32",
        "check": check,
    }
    return Task(id="/".join(names.values()), plugin="acme", **names)


TASKS = [task(check) for check in ("gradients.h", "gradients.cs", "values", "values.repeat")]
PLAN = Plan(TASKS, TASKS, [], {}, [], {"tensorflow": "2.22.0"})


def outcomes(*statuses):
    return [
        Result.of(t, status, "it broke\nbadly") for t, status in zip(TASKS, statuses, strict=True)
    ]


def applied(expectations, results):
    return [expectations.apply(result).status for result in results]


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "expected.toml").write_bytes(text.encode(encoding))
    return ExpectedFile(tmp_path / "expected.toml")


def test_expected_failures_are_strict(tmp_path):
    expectations = Expectations(PLAN, written(tmp_path, ENTRY))
    results = outcomes("crashed", "passed", "failed", "passed")
    assert applied(expectations, results) == ["xfailed", "xpassed", "failed", "passed"]
    assert list(expectations.stale()) == []


def test_an_entry_that_matches_nothing_is_stale(tmp_path):
    (problem,) = Expectations(PLAN, written(tmp_path, ENTRY.replace("Block*", "Block"))).stale()
    assert "Block/acme/*/*/gradients.* is stale" in problem


@pytest.mark.parametrize(
    ("owner", "versions", "status"),
    [("acme", ">=2.22", "xfailed"), ("acme", "<2.22", "failed"), ("other", "", "failed")],
)
def test_a_plugin_speaks_for_its_own_kernels_and_the_versions_it_names(owner, versions, status):
    entry = ExpectedFailure("*", "*", "*", "Known.", tensorflow=versions)
    plan = dataclasses.replace(PLAN, expected=[(owner, entry)])
    assert Expectations(plan, None).apply(Result.of(TASKS[0], "failed")).status == status


def test_an_update_makes_the_run_green_and_keeps_comments_and_reasons(tmp_path):
    file = written(tmp_path, f"# Ours.\n{ENTRY}\n{ENTRY.replace('acme', 'gone')}")
    results = outcomes("failed", "passed", "passed", "crashed")
    file.update(results, PLAN)
    again = ExpectedFile(file.path)
    assert [(e.check, e.reason) for e in again.entries] == [
        ("gradients.h", "Später."),
        ("values.repeat", "it broke"),
    ]
    assert applied(Expectations(PLAN, again), results) == ["xfailed", "passed", "passed", "xfailed"]
    assert file.path.read_text().count("# Ours.") == 1


def test_an_update_for_one_check_leaves_its_details_green(tmp_path):
    file = ExpectedFile(tmp_path / "new.toml", may_be_new=True)
    results = outcomes("passed", "passed", "failed", "passed")
    file.update(results, PLAN)
    expectations = Expectations(PLAN, ExpectedFile(file.path))
    assert applied(expectations, results) == ["passed", "passed", "xfailed", "passed"]


def test_an_update_that_removes_every_entry_leaves_a_file_that_takes_new_ones(tmp_path):
    file = written(tmp_path, f"format = 1\n{ENTRY}")
    file.update(outcomes(*["passed"] * 4), PLAN)
    assert len(written(tmp_path, file.path.read_text() + ENTRY).entries) == 1


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    clean = written(tmp_path, ENTRY).entries
    assert written(tmp_path, ENTRY.replace("\n", "\r\n"), "utf-8-sig").entries == clean


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        (ENTRY, "utf-16", "not TOML in UTF-8"),
        (ENTRY.replace("Später.", " "), "utf-8", "entry 1 reason"),
        (ENTRY + 'dtpye = "float16"', "utf-8", "entry 1 dtpye"),
        (ENTRY + 'tensorflow = "new"', "utf-8", "entry 1 tensorflow"),
        ("format = 2", "utf-8", "format"),
        ("[[expected]", "utf-8", "line 1"),
        ("#" * (2**20 + 1), "utf-8", "expected at most"),
    ],
    ids=range(7),
)
def test_a_bad_file_names_the_cause(tmp_path, text, encoding, message):
    with pytest.raises(UsageError, match=message):
        written(tmp_path, text, encoding)


def test_what_users_stored_in_format_1_still_opens():
    (entry,) = ExpectedFile(STORED / "expected-1.toml").entries
    assert (entry.op, entry.dtype, entry.tensorflow) == ("BlockLSTM", "float32", ">=2.20")
    (failure,) = Report.load(STORED / "report-1.json").failures
    assert (failure.check, failure.status) == ("gradients.h", "failed")
    with pytest.raises(AssertionError, match="h has no gradient"):
        runpy.run_path(STORED / "script-1.txt")
