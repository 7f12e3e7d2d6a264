"""That the written package passes the kit and its own tox is shown by `tox -e scaffold`."""

import ast
import tomllib

import pytest

from opdock_conformance.errors import UsageError
from opdock_conformance.scaffold import write_plugin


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
