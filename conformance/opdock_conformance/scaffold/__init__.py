"""`opdock new`: a plugin package, or a C++ op with its test, that passes the kit as it stands."""

import json
import keyword
import re
import shlex
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse

import jinja2

import opdock
from opdock.extend import resolve_destination, staged
from opdock_conformance.errors import UsageError

_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?")
_BUILT_IN_KERNELS = ("native", "portable", "emulated", "fused", "xla", "tflite", "onnxruntime")
_NO_SOURCE = "./set-OPDOCK_REQUIREMENT-to-the-folder-wheel-or-git-URL-of-opdock"
"""A path that pip's error quotes. With no requirement, it would take any `opdock` from an index."""


def write_plugin(folder: Path) -> str:
    """Write a plugin package whole or not at all, and say what to do next."""
    target = _checked(folder)
    package = f"{_snake_case(target.name)}_plugin"
    files = {name: name for name in ("pyproject.toml", "tox.ini", "README.md")}
    for name in ("__init__.py", "ops.py", "reference.py", "kernels.py", "plugin.py", "py.typed"):
        files[name] = f"{package}/{name}"
    requirement = _opdock_requirement()
    op = f"{_camel_case(target.name)}Gate"
    _write(target, "plugin", files, package=package, op=op, opdock=requirement)

    lines = [
        f"Wrote {folder}. Next:",
        f"  pip install -e {shlex.quote(str(target))}",
        f"  opdock conform --plugin {target.name}",
    ]
    if requirement == _NO_SOURCE:
        lines.append(
            "This opdock was not installed from an address that another machine could use. "
            "Before you run tox, set OPDOCK_REQUIREMENT to opdock's folder, wheel or git URL."
        )
    return "\n".join(lines)


def write_cpp_op(folder: Path) -> str:
    """Write a C++ op with its gradient and test, whole or not at all, and say what to do next."""
    target = _checked(folder)
    function = f"{_snake_case(target.name)}_swish"
    files = {
        "README.md": "README.md",
        "build.py": "build.py",
        "op.cc": f"{function}.cc",
        "op.py": f"{function}_op.py",
        "test_op.py": f"test_{function}.py",
    }
    _write(target, "cpp", files, op=f"{_camel_case(target.name)}Swish", function=function)
    return "\n".join(
        [
            f"Wrote {folder}. Next:",
            f"  cd {shlex.quote(str(target))}",
            "  python build.py",
            f"  python test_{function}.py",
        ]
    )


def _checked(folder: Path) -> Path:
    target = resolve_destination(folder)
    name = target.name
    if not _NAME.fullmatch(name) or keyword.iskeyword(name):
        raise UsageError(
            f"the name is {name!r}, expected up to 64 letters, digits, - and _, from a letter on"
        )
    if name in (*opdock.installed_plugins(), *_BUILT_IN_KERNELS):
        raise UsageError(f"the name {name} is taken by an installed plugin or a built-in kernel")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{folder} exists already, expected a new or empty folder")
    return target


def _write(target: Path, kind: str, files: Mapping[str, str], **values: str) -> None:
    """`files` maps each template of this kind to its path in the project."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("opdock_conformance.scaffold", f"templates/{kind}"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    with staged(target) as draft:
        for template, path in files.items():
            text = environment.get_template(f"{template}.jinja").render(values, name=target.name)
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_text(text, encoding="utf-8")


def _snake_case(name: str) -> str:
    return name.lower().replace("-", "_")


def _camel_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in re.split("[-_]", name))


def _opdock_requirement() -> str:
    """How another machine gets this opdock."""
    origin = json.loads(metadata.distribution("opdock").read_text("direct_url.json") or "{}")
    scheme = urlparse(origin.get("url", "")).scheme
    if scheme in ("", "file"):
        return _NO_SOURCE
    if vcs := origin.get("vcs_info"):
        return f"opdock @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"opdock @ {origin['url']}"
