"""Every Python block in the manual, and every script in examples/, runs."""

import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    import opdock_tpu_embedding

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])
    yield
    opdock_tpu_embedding.reset()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_a_pages_blocks_run_in_order(page, tmp_path, monkeypatch):
    # From a file, since AutoGraph and pydantic look up source and modules.
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    module = types.ModuleType("page")
    module.__file__ = str(script)
    monkeypatch.setitem(sys.modules, "page", module)
    exec(compile(script.read_text(), script, "exec"), vars(module))


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_an_example_runs(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def test_the_readme_shows_what_the_terminal_does():
    pytest.importorskip("ai_edge_litert")
    runpy.run_path(str(ROOT / "examples/save_detector.py"), run_name="__main__")
    shown = re.search(r"^\$ (opdock .*)\n([^`].*\n)+", (ROOT / "README.md").read_text(), re.M)
    command, *lines = shown[0].removeprefix("$ ").splitlines()
    run = subprocess.run([sys.executable, "-m", *command.split()], capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stdout.splitlines()[: len(lines)] == lines
