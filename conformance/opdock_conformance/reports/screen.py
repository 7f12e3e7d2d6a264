"""Prints text and tables that may hold users' text."""

import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from opdock.extend import aligned
from opdock_conformance.reports.text import printable


class Screen:
    """Lines are never wrapped or cut, so that a log can be searched."""

    def __init__(self, on_stderr: bool = False) -> None:
        self._console = Console(soft_wrap=True, highlight=False, stderr=on_stderr)

    def say(self, text: str, style: str = "", indent: str = "") -> None:
        self._console.print(Text(textwrap.indent(self._safe(text), indent), style))

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> None:
        """Cells that are `str` may be any text. Those that are `Text` are the kit's own words."""
        head = [Text(self._safe(name), "bold") for name in header]
        body = [[self._safe(c) if isinstance(c, str) else c for c in row] for row in rows]
        self._console.print(Text("\n").join(aligned([head, *body])))

    def _safe(self, text: str) -> str:
        encoding = self._console.encoding
        return printable(text).encode(encoding, "backslashreplace").decode(encoding)
