"""Tables for the terminal."""

from collections.abc import Sequence

from rich.text import Text


def aligned(rows: Sequence[Sequence[str | Text]]) -> list[Text]:
    """The rows as lines with aligned columns. Nothing is cut or wrapped, so grep finds any name."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            Text.assemble(cell, " " * (w - len(cell))) for cell, w in zip(row, widths, strict=True)
        ]
        line = Text("  ").join(cells)
        line.rstrip()
        lines.append(line)
    return lines
