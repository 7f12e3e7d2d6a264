"""Runs every benchmark, and rewrites the table and the plot in docs/performance.md."""

import importlib
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path

from harness import Row, show

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
PLOT = HERE.parent / "docs" / "images" / "performance.svg"
FIGURES = re.compile(r"(?s)(<!-- figures -->\n).*(<!-- /figures -->)")


def main() -> None:
    scripts = [path.stem for path in sorted(HERE.glob("*.py")) if "\ndef rows(" in path.read_text()]
    # A process each, since some scripts change TensorFlow's devices or kernels for good.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        measured = dict(zip(scripts, pool.map(_measure, scripts), strict=True))
    figures = "\n\n".join([_machine(), *(_table(name, rows) for name, rows in measured.items())])
    PAGE.write_text(FIGURES.sub(lambda m: f"{m[1]}{figures}\n{m[2]}", PAGE.read_text()))
    _plot([row for rows in measured.values() for row in rows if row.target])


def _measure(script: str) -> list[Row]:
    rows = list(importlib.import_module(script).rows())
    show(rows)
    return rows


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("tensorflow", "keras", "torch")
    )
    return (
        f"Measured on {os.cpu_count()} CPU cores ({named[1] if named else platform.machine()}), "
        f"with Python {platform.python_version()}, {versions}."
    )


def _table(script: str, rows: list[Row]) -> str:
    lines = [
        f"### benchmarks/{script}.py",
        "",
        "| Work | Peer | Ratio | Quartiles | Target |",
        "|---|---|---|---|---|",
    ]
    for row in rows:
        target = ""
        if row.target:
            target = f"{row.target:.2f}, {'met' if row.ratio <= row.target else '**missed**'}"
        spread = f"{row.low:.2f} to {row.high:.2f}"
        lines.append(f"| {row.work} | {row.peer} | {row.ratio:.2f} | {spread} | {target} |")
    return "\n".join(lines)


def _plot(rows: list[Row]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    axes.errorbar(
        [row.ratio for row in rows],
        places,
        xerr=[[row.ratio - row.low for row in rows], [row.high - row.ratio for row in rows]],
        fmt="o",
        label="median and quartiles",
    )
    axes.scatter([row.target for row in rows], places, 160, "black", marker="|", label="target")
    labels = [f"{row.work.strip('*')}\nagainst {row.peer}" for row in rows]
    axes.set_yticks(places, labels, fontsize=8)
    axes.set(xscale="log", xlabel="our time / the peer's time (lower is better)")
    ticks = [0.125, 0.25, 0.5, 1, 2, 4]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "opdock"}):
        figure.savefig(PLOT, metadata={"Date": None})


if __name__ == "__main__":
    main()
