"""`opdock new`: a plugin package that passes the kit as it stands."""

import json
import keyword
import re
import shlex
import tempfile
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import jinja2

import opdock
from opdock_conformance.errors import UsageError

_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?")
_BUILT_IN_KERNELS = ("native", "portable", "emulated")
_FILES = ("pyproject.toml", "tox.ini", "README.md")
_MODULES = ("__init__.py", "ops.py", "reference.py", "kernels.py", "plugin.py", "py.typed")


def write_plugin(folder: Path) -> str:
    """Write the package whole or not at all, and say what to do next."""
    name = folder.resolve().name
    _check(folder, name)
    package = f"{name.lower().replace('-', '_')}_plugin"
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opdock_conformance.scaffold"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    values = {
        "name": name,
        "package": package,
        "op": "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", name)) + "Gate",
        "opdock": _opdock_requirement(),
    }
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.resolve().parent) as scratch:
        draft = Path(scratch, name)
        (draft / package).mkdir(parents=True)
        for path in (*(draft / file for file in _FILES), *(draft / package / m for m in _MODULES)):
            text = environment.get_template(f"{path.name}.jinja").render(values)
            path.write_text(text, encoding="utf-8")
        # An empty folder may be the shell's own, so it is filled and not replaced.
        for source in list(draft.iterdir()) if folder.exists() else [draft]:
            source.rename(folder / source.relative_to(draft))
    return (
        f"Wrote {folder}. Next:\n"
        f"  pip install -e {shlex.quote(str(folder.resolve()))}\n"
        f"  opdock conform --plugin {name}"
    )


def _check(folder: Path, name: str) -> None:
    if not _NAME.fullmatch(name) or keyword.iskeyword(name):
        raise UsageError(
            f"the name is {name!r}, expected up to 64 letters, digits, - and _, from a letter on"
        )
    if name in (*opdock.installed_plugins(), *_BUILT_IN_KERNELS):
        raise UsageError(f"the name {name} is taken by an installed plugin or a built-in kernel")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already, expected a new or empty folder")


def _opdock_requirement() -> str:
    """The source that this opdock came from, so that tox installs the same one."""
    distribution = metadata.distribution("opdock")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"opdock @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    url = urlparse(origin.get("url", ""))
    if url.scheme and (url.scheme != "file" or Path(url2pathname(url.path)).exists()):
        return f"opdock @ {origin['url']}"
    return f"opdock=={distribution.version}"
