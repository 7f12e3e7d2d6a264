"""A MkDocs hook that writes a page for each op from its schema."""

import html
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import opdock
from opdock.registry.describe import describe

PLUGINS = ("lstm", "optimizers", "cudnn", "tpu_embedding")
SECTIONS = ("attributes", "inputs", "outputs", "kernels")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    registry = opdock.Registry(PLUGINS)
    ops = [describe(registry, op.schema.name) for name in PLUGINS for op in registry.ops(name)]
    for op in ops:
        files.append(File.generated(config, f"ops/{op['name']}.md", content=_page(op)))
    files.append(File.generated(config, "ops/index.md", content=_index(ops)))
    return files


def _index(ops: list[dict[str, Any]]) -> str:
    parts = ["# Op reference"]
    for plugin, own in itertools.groupby(ops, key=lambda op: op["plugin"]):
        parts += [f"## {plugin}", "\n".join(f"- [{op['name']}]({op['name']}.md)" for op in own)]
    return "\n\n".join(parts)


def _page(op: Mapping[str, Any]) -> str:
    parts = [f"# {op['name']}", f"`from opdock_{op['plugin']} import {op['name']}`"]
    # Formulas are full of stars and underscores, so the docstring is shown as it is written.
    parts.append(f"```text\n{op['doc']}\n```")
    for section in SECTIONS:
        if op[section]:
            parts += [f"## {section.title()}", _table(op[section])]
    if op["rules"]:
        parts += ["## Rules", "\n".join(f"- {_cell(rule)}" for rule in op["rules"])]
    return "\n\n".join(parts)


def _table(rows: list[Mapping[str, Any]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    body = [line(map(_cell, row.values())) for row in rows]
    return "\n".join([line(rows[0]), line("---" for _ in rows[0]), *body])


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = html.escape(", ".join(value) if isinstance(value, list) else str(value), quote=False)
    return text.replace("*", "\\*").replace("|", "&#124;")
