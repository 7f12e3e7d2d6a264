"""A benchmark's rows: our time as a ratio to a peer measured in the same run."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from opdock_conformance.timing import Quartiles

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


@dataclass(frozen=True)
class Row:
    """Our time divided by a peer's: the median over the rounds, and its quartiles."""

    work: str
    peer: str
    ratio: float
    low: float
    high: float
    detail: str = ""
    headline: bool = False
    """Whether the README and the plot show it."""


def compare(
    work: str, ours: list[float], peer: str, theirs: list[float], headline: bool = False
) -> Row:
    """The row for two series from one `interleave`."""
    low, median, high = Quartiles.of_ratios(ours, theirs)
    return Row(work, peer, median, low, high, headline=headline)


def measured_once(work: str, peer: str, ratio: float, detail: str = "") -> Row:
    return Row(work, peer, ratio, ratio, ratio, detail)


def geometric_mean(rows: list[Row]) -> Row:
    """One row that sums up the same work at several sizes."""
    ratio, low, high = (
        statistics.geometric_mean(getattr(row, field) for row in rows)
        for field in ("ratio", "low", "high")
    )
    detail = "By size: " + ", ".join(f"{row.ratio:.2f}" for row in rows)
    return Row(rows[0].work, rows[0].peer, ratio, low, high, detail, rows[0].headline)


def show(rows: Iterable[Row]) -> None:
    """Print rows as they are measured."""
    for row in rows:
        spread = f"{row.low:.2f} to {row.high:.2f}"
        print(f"{row.work}: {row.ratio:.2f} x {row.peer} ({spread}) {row.detail}", flush=True)


def replace_figures(page: Path, name: str, figures: str) -> None:
    """Rewrite what stands between the page's comments of that name."""
    marked = re.compile(rf"(?s)(<!-- {name} -->\n).*(<!-- /{name} -->)")
    text, count = marked.subn(lambda m: f"{m[1]}\n{figures}\n\n{m[2]}", page.read_text())
    if not count:
        raise SystemExit(f"{page} lacks the lines <!-- {name} --> and <!-- /{name} -->")
    page.write_text(text)
