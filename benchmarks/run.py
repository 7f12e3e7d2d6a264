"""Runs benchmarks, and rewrites the figures in docs/performance.md and README.md.

Name some sections to measure only those. The others keep their figures, which results.json holds.
"""

import argparse
import dataclasses
import importlib
import json
import multiprocessing
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from harness import PAGE, Row, replace_figures, show

HERE = Path(__file__).parent
RESULTS = HERE / "results.json"
README = HERE.parent / "README.md"
PLOT = HERE.parent / "docs" / "images" / "performance.svg"


class Section(NamedTuple):
    title: str
    script: str
    function: str = "rows"


SECTIONS = {
    "kit": Section("The kit", "kit", "ops"),
    "chains": Section("Chains", "kit", "chains"),
    "lstm_inference": Section("LSTM inference", "recurrent", "lstm_inference"),
    "lstm_training": Section("LSTM training", "recurrent", "lstm_training"),
    "gru": Section("GRU", "recurrent", "gru"),
    "networks": Section("Several layers, and ragged lengths", "recurrent", "networks"),
    "scaling": Section("Longer sequences", "scaling"),
    "optimizers": Section("Optimizers", "optimizers"),
    "tpu_embedding": Section("The TPU embedding emulator", "tpu_embedding"),
    "bridge": Section("Raw ops under opdock run", "bridge"),
    "first_use": Section("Compiling a fused kernel", "first_use"),
    "dispatch": Section("The cost of a builder's call", "dispatch"),
    "models": Section("The verdict on a whole model", "models"),
    "registry": Section("Many plugins", "registry"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    chosen = parser.parse_args().sections or list(SECTIONS)
    if unknown := [name for name in chosen if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    # A process each, since some sections change TensorFlow's devices or kernels for good.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, rows in zip(chosen, pool.map(measure, chosen), strict=True):
            record(name, rows)
    write_figures()


def measure(name: str) -> list[Row]:
    section = SECTIONS[name]
    rows = list(getattr(importlib.import_module(section.script), section.function)())
    show(rows)
    return rows


def record(name: str, rows: list[Row]) -> None:
    def rounded(row: Row) -> dict[str, object]:
        fields = dataclasses.asdict(row).items()
        return {
            key: round(value, 3) if isinstance(value, float) else value for key, value in fields
        }

    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[name] = {"machine": _machine(), "rows": [rounded(row) for row in rows]}
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def write_figures() -> None:
    results = json.loads(RESULTS.read_text())
    names = [name for name in SECTIONS if name in results]
    rows = {name: [Row(**row) for row in results[name]["rows"]] for name in names}
    machines = dict.fromkeys(results[name]["machine"] for name in names)
    measured_on = f"Measured on {'; and on '.join(machines)}."
    replace_figures(
        PAGE, "figures", "\n\n".join([measured_on, *(_table(n, rows[n]) for n in names)])
    )

    headlines = [row for name in names for row in rows[name] if row.headline]
    lines = ["| Work | Peer | Our time / the peer's |", "|---|---|---|"]
    lines += [f"| {row.work} | {row.peer} | {row.ratio:.2f} |" for row in headlines]
    replace_figures(README, "figures", "\n".join(lines))
    _plot(headlines)


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    packages = ("tensorflow", "keras", "numba", "torch", "onnxruntime")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    return (
        f"{os.cpu_count()} CPU cores ({named[1] if named else platform.machine()}), "
        f"with Python {platform.python_version()}, {versions}"
    )


def _table(name: str, rows: list[Row]) -> str:
    lines = [
        f"### {SECTIONS[name].title}",
        "",
        "| Work | Peer | Ratio | Quartiles | Detail |",
        "|---|---|---|---|---|",
    ]
    for row in rows:
        spread = "" if row.low == row.high else f"{row.low:.2f} to {row.high:.2f}"
        lines.append(f"| {row.work} | {row.peer} | {row.ratio:.2f} | {spread} | {row.detail} |")
    return "\n".join(lines)


def _plot(rows: list[Row]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [f"{row.work}\nagainst {row.peer}" for row in rows],
        [row.ratio for row in rows],
        xerr=[[row.ratio - row.low for row in rows], [row.high - row.ratio for row in rows]],
    )
    axes.axvline(1, color="black")
    axes.set(xlabel="our time / the peer's time (lower is better): median and quartiles")
    axes.tick_params(axis="y", labelsize=8)
    axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "opdock"}):
        figure.savefig(PLOT, metadata={"Date": None})


if __name__ == "__main__":
    main()
