"""`opdock run` against `python`, on programs that do not import TensorFlow."""

import os
import signal
import subprocess
import sys

import pytest

OPDOCK_RUN = [sys.executable, "-m", "opdock", "run"]

PROGRAM = """
import os, sys
print(sys.argv, sys.path, __name__, sorted(globals()), sorted(sys.modules.keys() & {"numpy"}))
print(os.environ.get("TF_CPP_MIN_LOG_LEVEL"), getattr(sys, "customized", None), sys.stdin.read())
if "fail" in sys.argv:
    open("absent")
sys.exit(41)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.customized = True")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path}
    env.pop("TF_CPP_MIN_LOG_LEVEL", None)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return lambda *command: subprocess.Popen(command, cwd=tmp_path, env=env, text=True, **pipes)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["program.py", "--help", "-m", "--", "--wait", "a b", ""], 41),
        (["-m", "program", "-h", "--no-gradients"], 41),
        (["-c", PROGRAM, "-x"], 41),
        (["-", "x"], 41),
        (["program.py", "fail"], 1),
        (["absent.py"], 2),
    ],
    ids=["script", "module", "code", "stdin", "exception", "absent"],
)
def test_a_program_behaves_as_under_python(start, arguments, code):
    processes = [start(*command, *arguments) for command in (OPDOCK_RUN, [sys.executable])]
    ours, theirs = (process.communicate(PROGRAM, timeout=120) for process in processes)
    assert ours == theirs
    assert [process.returncode for process in processes] == [code, code]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 9), (signal.SIGHUP, -signal.SIGHUP)])
def test_signals_go_to_the_program(start, number, code):
    program = (
        "import signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(9)); print(flush=True); input()"
    )
    with start(*OPDOCK_RUN, "-c", program) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(timeout=120) == code
