"""That the written package passes the kit and its own tox is shown by `tox -e scaffold`."""

import ast
import json
import shutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest

from opdock_conformance import scaffold
from opdock_conformance.errors import UsageError
from opdock_conformance.scaffold import write_cpp_op, write_plugin

GIT = {"vcs": "git", "commit_id": "abc"}


@pytest.mark.parametrize("name", ["acme", "My-Kernels_2"])
def test_the_package_is_named_after_its_folder(tmp_path, name):
    write_plugin(tmp_path / name)
    project = tomllib.loads((tmp_path / name / "pyproject.toml").read_text())["project"]
    module = project["entry-points"]["opdock.v1"][name]
    assert (tmp_path / name / f"{module.replace('.', '/')}.py").is_file()
    assert sum(bool(ast.parse(path.read_text()).body) for path in tmp_path.rglob("*.py")) == 5
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_empty_folder_is_filled(tmp_path):
    (tmp_path / "acme").mkdir()
    write_plugin(tmp_path / "acme")
    assert (tmp_path / "acme" / "tox.ini").is_file()


@pytest.mark.parametrize("name", ["2fast", "two words", "a;b", "lstm", "native", "taken"])
def test_a_bad_or_taken_name_writes_nothing(tmp_path, name):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "mine.txt").touch()
    with pytest.raises(UsageError):
        write_plugin(tmp_path / name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine.txt", "taken"]


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": "file:///home/me/opdock", "dir_info": {}}, scaffold._NO_SOURCE),
        ({"url": "file:///home/me/opdock", "vcs_info": GIT}, scaffold._NO_SOURCE),
        ({"url": "https://x.example/o", "vcs_info": GIT}, "opdock @ git+https://x.example/o@abc"),
        ({}, scaffold._NO_SOURCE),
    ],
)
def test_tox_gets_opdock_as_another_machine_can(tmp_path, monkeypatch, origin, requirement):
    installed = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(scaffold, "metadata", SimpleNamespace(distribution=lambda name: installed))
    advice = write_plugin(tmp_path / "acme")
    assert f"{{env:OPDOCK_REQUIREMENT:{requirement}}}" in (tmp_path / "acme/tox.ini").read_text()
    assert ("OPDOCK_REQUIREMENT" in advice) == (not origin.get("url", "").startswith("https"))


def test_a_cpp_project_names_its_op_after_its_folder(tmp_path):
    write_cpp_op(tmp_path / "my-ops")
    assert 'REGISTER_OP("MyOpsSwish")' in (tmp_path / "my-ops/my_ops_swish.cc").read_text()
    assert sum(bool(ast.parse(path.read_text()).body) for path in tmp_path.rglob("*.py")) == 3


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_a_cpp_project_builds_and_passes(tmp_path):
    write_cpp_op(tmp_path / "acme")
    for script in ("build.py", "test_acme_swish.py"):
        subprocess.run([sys.executable, script], cwd=tmp_path / "acme", check=True)
    assert "gradients" in (tmp_path / "acme/report.html").read_text()
