"""Interleaved timing, reported as a ratio to a peer measured in the same run."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

ROUNDS = 11
SECONDS_PER_TURN = 0.05
SECONDS_TO_SETTLE = 0.01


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


def interleave(work: Mapping[str, Callable[[], object]]) -> dict[str, list[float]]:
    """Seconds per call of each contender in each round. Turns alternate, so noise hits all."""
    repeats = {}
    for name, run in work.items():
        run()
        repeats[name] = max(1, round(SECONDS_PER_TURN / _time(run, 1)))
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(ROUNDS):
        for name, run in work.items():
            # The last contender's threads may still spin, and its data fills the caches.
            time.sleep(SECONDS_TO_SETTLE)
            if repeats[name] > 1:
                run()
            seconds[name].append(_time(run, repeats[name]))
    return seconds


def compare(
    work: str, ours: list[float], peer: str, theirs: list[float], headline: bool = False
) -> Row:
    """The row for two series from one `interleave`."""
    low, median, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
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


def _time(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats
