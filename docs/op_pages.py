"""A MkDocs hook that writes a page for each op, and lists those pages in the op reference."""

import collections
import functools
import html
from collections.abc import Iterable, Mapping
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import opdock
from opdock.registry.describe import describe

PLUGINS = ("lstm", "optimizers", "cudnn", "tpu_embedding", "standard")
TESTING = {"samples": "Samples", "comparison": "Comparison", "unspecified": "Unspecified"}


@functools.cache
def _registry() -> opdock.Registry:
    return opdock.Registry(PLUGINS)


def _ops_by_heading() -> dict[str, list[str]]:
    """The declared ops by plugin, and then the standard plugin's other ops by family."""
    registry = _registry()
    groups = collections.defaultdict(list)
    for plugin in PLUGINS:
        groups[f"Declared by `{plugin}`"] = [op.schema.name for op in registry.ops(plugin)]
    for name in sorted(registry.named_specs(), key=lambda op: (registry.spec(op).family, op)):
        groups[f"Standard: {registry.spec(name).family}"].append(name)
    return groups


def _file_name(op: str) -> str:
    return f"{op.replace('>', '')}.md"  # An op's name may have a namespace: Addons>GatherTree.


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for ops in _ops_by_heading().values():
        for op in ops:
            files.append(File.generated(config, f"ops/{_file_name(op)}", content=_page(op)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri != "ops/index.md":
        return markdown
    parts = [markdown]
    for heading, ops in _ops_by_heading().items():
        parts += [f"## {heading}", ", ".join(f"[{_cell(op)}]({_file_name(op)})" for op in ops)]
    return "\n\n".join(parts)


def _page(name: str) -> str:
    op = describe(_registry(), name)
    parts = [f"# {_cell(name)}"]
    if op["plugin"] != "standard" and not op["testing"]:
        parts.append(f"`from opdock_{op['plugin']} import {name}`")
    if name in _registry().named_specs():
        parts.append(f"A [standard op](../standard.md). To test it: `opdock conform --op {name}`")
        for tensor in (*op["inputs"], *op["outputs"]):
            tensor["shape"] = ""  # An OpDef has no shapes, and "any" would be untrue.
    else:
        # Formulas are full of stars and underscores, so the docstring is shown as it is written.
        parts.append(f"```text\n{op['doc']}\n```")
    if op["testing"]:
        facts = (f"- **{TESTING[topic]}.** {_cell(text)}" for topic, text in op["testing"].items())
        parts += ["## How it is tested", "\n".join(facts)]
    if defects := _known_defects().get(name):
        parts += ["## Known defects", "\n".join(f"- {defect}" for defect in defects)]
    for section in ("attributes", "inputs", "outputs", "kernels"):
        if op[section]:
            parts += [f"## {section.title()}", _table(op[section])]
    if op["rules"]:
        parts += ["## Rules", "\n".join(f"- {_cell(rule)}" for rule in op["rules"])]
    return "\n\n".join(parts)


@functools.cache
def _known_defects() -> dict[str, list[str]]:
    """For each op, one line for each reason that its expected failures give."""
    dtypes = collections.defaultdict(set)
    for _, entry in _registry().expected_failures():
        dtypes[entry.op, entry.kernel, entry.backend, entry.reason].add(entry.dtype)
    lines = collections.defaultdict(list)
    for (op, kernel, backend, reason), names in dtypes.items():
        where = [kernel, backend, *sorted(names)]
        lines[op].append(_cell(f"{', '.join(each for each in where if each != '*')}: {reason}"))
    return lines


def _table(rows: list[Mapping[str, Any]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    columns = [column for column in rows[0] if any(_cell(row[column]) for row in rows)]
    body = [line(_cell(row[column]) for column in columns) for row in rows]
    return "\n".join([line(columns), line("---" for _ in columns), *body])


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = html.escape(", ".join(value) if isinstance(value, list) else str(value), quote=False)
    return text.replace("*", "\\*").replace("|", "&#124;")
