"""The bridge changes a process for good, so its cases run in the programs of bridge_programs/."""

import functools
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opdock

PROGRAMS = Path(__file__).with_name("bridge_programs")
PYTHON = [sys.executable]
OPDOCK_RUN = [sys.executable, "-m", "opdock", "run"]

needs_tf_keras = pytest.mark.skipif(
    not importlib.util.find_spec("tf_keras"), reason="tf-keras is not installed"
)


def cases_of(program):
    return re.findall(r"^def case_(\w+)", (PROGRAMS / program).read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Runs a program once, and gives its process and each case's traceback or None."""

    @functools.cache
    def run(program, *command):
        results = tmp_path_factory.mktemp("bridge") / "results"
        results.touch()
        process = subprocess.run(
            [*command, PROGRAMS / program, results],
            cwd=results.parent,
            capture_output=True,
            text=True,
            timeout=900,
        )
        return process, dict(map(json.loads, results.read_text().splitlines()))

    return run


def check(case, process, failures):
    failure = failures.get(f"case_{case}", f"The program ended early:\n{process.stderr[-4000:]}")
    if failure:
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("case", cases_of("installed.py"))
def test_installed(case, outcome):
    check(case, *outcome("installed.py", *PYTHON))


def test_the_installed_program_ends_cleanly(outcome):
    process, _ = outcome("installed.py", *PYTHON)
    assert process.returncode == 0, process.stderr
    assert "ctypes callback" not in process.stderr


@needs_tf_keras
@pytest.mark.parametrize("case", cases_of("legacy.py"))
def test_run(case, outcome):
    check(case, *outcome("legacy.py", *OPDOCK_RUN))


@needs_tf_keras
def test_an_absent_gpu_gets_one_notice(outcome):
    process, _ = outcome("legacy.py", *OPDOCK_RUN)
    (notice,) = re.findall(r"^opdock: .*", process.stderr, re.MULTILINE)
    assert "GPU" in notice
    assert process.returncode == 0, process.stderr


@pytest.mark.slow
def test_exit_is_clean_while_work_is_queued(outcome):
    process, _ = outcome("exits.py", *OPDOCK_RUN, "--wait", "3600")
    assert process.returncode == 5, process.stderr
    assert not re.search("Traceback|terminate|Fatal|broken", process.stderr), process.stderr


def test_the_manuals_examples_run():
    """They are marked `py`, which keeps them out of the process that runs the other pages."""
    page = (Path(__file__).parents[2] / "docs/running-programs.md").read_text()
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert blocks
    subprocess.run([*PYTHON, "-c", "\n".join(blocks)], check=True, timeout=300)


@pytest.mark.parametrize("wrong", [{"wait": -1}, {"wait": float("nan")}, {"registry": False}])
def test_a_wrong_argument_is_refused_before_anything_changes(wrong):
    with pytest.raises(opdock.OpdockError, match=f"install: {next(iter(wrong))} is"):
        opdock.install(**wrong)
