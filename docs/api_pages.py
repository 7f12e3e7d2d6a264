"""A MkDocs hook that appends the documented names, with their docstrings, to the API reference."""

import ast
import functools
import html
import importlib
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import pydantic
from mkdocs.structure.pages import Page

from opdock.cli import command
from opdock.contracts import hooks
from opdock.registry.loading import Plugin
from opdock.registry.selection import Candidate, Explanation

DOCUMENTED = Path(__file__).parents[1] / "core/tests/public_surface/documented.txt"
RETURNED_CLASSES = {cls.__name__: cls for cls in (Explanation, Candidate, Plugin)}
"""Classes that a registry returns, and that no public module exports."""
LINE_WIDTH = 80

Names = dict[str, list[str]]
"""For each owner, such as a module, a class or a command, the names that it has."""


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri != "api.md":
        return markdown
    return "\n\n".join([markdown, *reference()])


def reference() -> Iterator[str]:
    """The blocks of Markdown for every documented name."""
    sections = _read_sections()
    members = {owner: names for section in sections.values() for owner, names in section.items()}
    for title, section in sections.items():
        yield f"## {title}"
        for owner, names in section.items():
            if owner.startswith("command "):
                yield from _command(owner.removeprefix("command "))
            elif owner in RETURNED_CLASSES:
                yield from _entry(owner, RETURNED_CLASSES[owner], names)
            elif owner == "hooks":
                for name in names:
                    yield from _entry(name, getattr(hooks, name), [])
            elif _is_module(owner):
                module = importlib.import_module(owner)
                for name in names:
                    path = f"{owner}.{name}"
                    yield from _entry(path, getattr(module, name), members.get(path, []))


def _read_sections() -> dict[str, Names]:
    """The list's paragraphs by the comment that heads each. The first explains the file."""
    sections: dict[str, Names] = {}
    for paragraph in DOCUMENTED.read_text().split("\n\n")[1:]:
        title, *lines = paragraph.splitlines()
        section = sections.setdefault(title.removeprefix("# "), {})
        for line in lines:
            owner, names = line.split(":")
            section.setdefault(owner, []).extend(names.split())
    return sections


def _is_module(owner: str) -> bool:
    """A class's line adds members to the entry that its module's line makes."""
    return owner.islower()


def _command(name: str) -> Iterator[str]:
    parent = click.Context(command, info_name="opdock", terminal_width=LINE_WIDTH)
    subcommand = command.get_command(parent, name)
    context = click.Context(subcommand, parent, info_name=name, **subcommand.context_settings)
    yield f"### `opdock {name}`"
    yield f"```text\n{subcommand.get_help(context)}\n```"


def _entry(path: str, value: Any, members: list[str]) -> Iterator[str]:
    name = path.rpartition(".")[2]
    yield f"### `{path}`"
    if _is_defined_as(name, value):
        if signature := _signature(name, value):
            yield f"```text\n{signature}\n```"
        yield _markdown(_own_docstring(value))
        members = [*members, *_documented_fields(value, members)]
    else:
        yield _markdown(_constant_docstring(name, value))
    described = dict(_member(value, member) for member in members)
    for label, text in described.items():
        if text:
            yield "- " + textwrap.indent(f"**`{label}`**: {_markdown(text)}", "    ").strip()
    if others := [f"`{label}`" for label, text in described.items() if not text]:
        yield f"{'Other members' if any(described.values()) else 'Members'}: {', '.join(others)}."


def _is_defined_as(name: str, value: Any) -> bool:
    """Whether it is one of our functions, classes or modules, and not a constant or an alias."""
    if inspect.ismodule(value):
        return True
    is_ours = getattr(value, "__module__", "").startswith("opdock")
    return is_ours and getattr(value, "__name__", None) == name


def _documented_fields(value: Any, listed: list[str]) -> list[str]:
    """The arguments of a class that have a docstring, and are not listed as its members."""
    if not inspect.isclass(value) or not _is_constructed_by_users(value):
        return []
    arguments = inspect.signature(value).parameters
    return [name for name in arguments if name in _docstrings(value) and name not in listed]


def _member(owner: type, name: str) -> tuple[str, str]:
    """A member's label and its docstring."""
    value = inspect.getattr_static(owner, name, None)
    if isinstance(value, property | functools.cached_property):
        return name, inspect.getdoc(value) or ""
    if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
        method = getattr(owner, name)
        parameters = _parameters(method, with_types=False)
        return f"{name}({', '.join(parameters)})", inspect.getdoc(method) or ""
    return name, next(filter(None, (_docstrings(base).get(name) for base in owner.__mro__)), "")


def _is_constructed_by_users(cls: type) -> bool:
    if cls in RETURNED_CLASSES.values() or getattr(cls, "_is_protocol", False):
        return False
    return not issubclass(cls, BaseException | pydantic.BaseModel)


def _signature(name: str, value: Any) -> str:
    """How to call it, or nothing for what users do not construct."""
    if inspect.isclass(value) and issubclass(value, BaseException):
        return f"class {name}({', '.join(base.__name__ for base in value.__bases__)})"
    if inspect.ismodule(value) or (inspect.isclass(value) and not _is_constructed_by_users(value)):
        return ""
    parameters = _parameters(value, with_types=True)
    one_line = f"{name}({', '.join(parameters)})"
    if len(one_line) <= LINE_WIDTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), ")"])


def _parameters(function: Any, with_types: bool) -> list[str]:
    texts: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(t[0] == "*" for t in texts):
            texts.append("*")
        shown = parameter if with_types else parameter.replace(annotation=parameter.empty)
        without_reprs = re.sub(r"<[^<>]*(<[^<>]*>)?[^<>]*>|Ellipsis", "...", str(shown))
        texts.append(re.sub(r"\b([a-z_]+\.)+(?=[A-Za-z])", "", without_reprs))
    return texts


def _own_docstring(value: Any) -> str:
    """Neither an inherited docstring, nor the signature that a dataclass puts in place of one."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{value.__name__}(") else text


def _constant_docstring(name: str, value: Any) -> str:
    """The string below the constant's assignment, in whichever module assigns it."""
    for path, module in list(sys.modules.items()):
        if path.startswith("opdock") and vars(module).get(name) is value:
            text = _docstrings(module).get(name)
            if text:
                return text
    return ""


@functools.cache
def _docstrings(owner: Any) -> dict[str, str]:
    """The strings that follow assignments in a module or class. Python itself discards them."""
    module = owner.__name__ if inspect.ismodule(owner) else owner.__module__
    if not module.startswith("opdock"):
        return {}
    docstrings = {}
    for node in ast.walk(ast.parse(inspect.getsource(owner))):
        body = getattr(node, "body", None)
        if not isinstance(body, list):
            continue
        for statement, following in itertools.pairwise(body):
            text = getattr(getattr(following, "value", None), "value", None)
            if not (isinstance(following, ast.Expr) and isinstance(text, str)):
                continue
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                target = getattr(statement, "target", None) or statement.targets[0]
                docstrings[ast.unparse(target).removeprefix("self.")] = inspect.cleandoc(text)
    return docstrings


def _markdown(docstring: str) -> str:
    blocks = []
    for paragraph in docstring.split("\n\n"):
        heading, _, rest = paragraph.partition("\n")
        if heading in ("Args:", "Raises:", "Returns:"):
            items = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            blocks += [heading, "\n".join(f"- {_escaped(item)}" for item in items)]
        elif paragraph.startswith("    "):
            blocks.append(paragraph)
        else:
            blocks.append(_escaped(paragraph))
    return "\n\n".join(blocks)


def _escaped(text: str) -> str:
    """One line, in which only code spans have a meaning for Markdown."""
    pieces = " ".join(text.split()).split("`")
    for index in range(0, len(pieces), 2):
        pieces[index] = re.sub(r"[*_\[\]]", r"\\\g<0>", html.escape(pieces[index], quote=False))
    return "`".join(pieces)
