"""Judge the standard ops on five implementations, and write the scoreboard.

It also rewrites the manual's totals and picture, which say what they rest on.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import click

import opdock
from opdock.extend import write_whole
from opdock_conformance import Report, Result
from opdock_conformance.reports.scoreboard import board, page, terminal

DOCS = Path(__file__).parent
# By column: the kernel, and whether oneDNN is on. It is off for the runtimes, which do not use it.
COLUMNS = {
    "CPU": ("native", False),
    "CPU with oneDNN": ("native", True),
    "XLA": ("xla", False),
    "TFLite": ("tflite", False),
    "ONNX Runtime": ("onnxruntime", False),
}
# The only checks that a runtime gets, so the CPU's columns are limited to them too.
CHECKS = ("shapes", "values", "gradients")
MAX_SCRIPT = 8000
"""In characters. Longer scripts are mostly data, and would make the page twice as large."""
TOTALS = re.compile(r"(?<=<!-- totals -->\n).*(?=<!-- end of totals -->)", re.DOTALL)
MAX_NAMED_OPS = 30
CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1280,2150"),
)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--family", "families", multiple=True, help="Only this family, such as Unary.")
@click.option("--op", "ops", multiple=True, help="Only this op, besides those of --family.")
@click.option("--dtype", "dtypes", multiple=True, help="Only this dtype.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    type=click.Choice(list(COLUMNS)),
    help="Judge only this column again, and keep the other reports.",
)
@click.option("--chains", default=1000, help="How many chains each column gets. 0 is none.")
@click.option("-j", "--jobs", help="As for opdock conform.")
@click.option("--reports", type=click.Path(path_type=Path), default="build/scoreboard")
@click.option("--html", type=click.Path(path_type=Path), default="build/scoreboard/scoreboard.html")
@click.option("--manual/--no-manual", default=True, help="Rewrite its totals and picture.")
def main(
    families: tuple[str, ...],
    ops: tuple[str, ...],
    dtypes: tuple[str, ...],
    columns: tuple[str, ...],
    chains: int,
    jobs: str | None,
    reports: Path,
    html: Path,
    manual: bool,
) -> None:
    chromium = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if manual and not chromium:
        raise click.UsageError("the manual's picture needs chromium on PATH, or give --no-manual")
    filters = [f"--op={op}" for op in (*ops_of(families), *ops)]
    filters += [f"--dtype={dtype}" for dtype in dtypes]
    workers = [f"--jobs={jobs}"] if jobs else []
    reports.mkdir(parents=True, exist_ok=True)
    files = {column: reports / f"{column}.json" for column in COLUMNS}
    of_chains = {column: reports / f"{column}, chains.json" for column in COLUMNS}
    for column in columns or COLUMNS:
        click.echo(f"Judging {column}")
        checks = [f"--check={check}" for check in CHECKS if COLUMNS[column][0] == "native"]
        judge(column, ["--plugin=standard", *filters, *checks, *workers], files[column])
        if chains:
            judge(column, [f"--chains={chains}", *workers], of_chains[column])
    every = [*files.values(), *(of_chains.values() if chains else ())]
    scores = read_for_publishing([file for file in every if file.exists()])
    write_whole(html, page.render(scores))
    terminal.show(scores)
    if manual and chromium:
        take_picture(chromium, html, DOCS / "images" / "scoreboard.png")
        text = (DOCS / "scoreboard.md").read_text()
        write_whole(DOCS / "scoreboard.md", TOTALS.sub(lambda _: totals(scores), text))


def ops_of(families: tuple[str, ...]) -> list[str]:
    specs = {op: spec for op, (_, spec) in opdock.Registry(["standard"]).named_specs().items()}
    known = sorted({spec.family for spec in specs.values()})
    for family in families:
        if family not in known:
            raise click.UsageError(f"there is no family {family!r} (families: {', '.join(known)})")
    return [op for op, spec in specs.items() if spec.family in families]


def judge(column: str, filters: list[str], report: Path) -> None:
    kernel, onednn = COLUMNS[column]
    arguments = ["conform", f"--kernel={kernel}", "--device=/CPU:0", *filters]
    with report.with_suffix(".log").open("w") as log:
        code = run_opdock(
            [*arguments, f"--json={report}"], log, TF_ENABLE_ONEDNN_OPTS=f"{onednn:d}"
        )
    if code not in (0, 1):  # 1 says that a kernel is wrong, which is what the page is for.
        raise click.ClickException(f"{column} could not be judged; see {log.name}")


def read_for_publishing(reports: list[Path]) -> board.Board:
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(folder, file.name) for file in reports]
        for file, copy in zip(reports, copies, strict=True):
            report = Report.load(file)
            results = [for_publishing(result) for result in report.results]
            copy.write_text(report.changed(results=results).model_dump_json())
        return board.read(copies)


def totals(scores: board.Board) -> str:
    """As Markdown, after a paragraph on what they rest on."""
    names = [each.name for each in scores.implementations]
    lines = [f"| Pairs of op and dtype | {' | '.join(names)} |", "|---" + "|--:" * len(names) + "|"]
    for aspect in scores.aspects:
        lines.append(f"| **{board.ASPECTS[aspect]}** |" + " |" * len(names))
        lines += [f"| {k} | {' | '.join(row)} |" for k, row in scores.totals(aspect).items()]
    if scores.chain_totals:
        lines.append("| **[Chains](chains.md)** |" + " |" * len(names))
        lines += [f"| {k} | {' | '.join(row)} |" for k, row in scores.chain_totals.items()]
    return "\n".join(["", textwrap.fill(basis(scores), 100), "", *lines, "", ""])


def basis(scores: board.Board) -> str:
    reports = [each.report for each in scores.implementations]

    def of_all(values: Iterable[str | None]) -> str:
        return " and ".join(sorted({value for value in values if value}))

    standard = opdock.Registry(["standard"]).named_specs()
    extent = f"These totals cover all {len(standard)} standard ops"
    if len(scores.dtypes) < len(standard):
        ops = f" ({', '.join(scores.dtypes)})" if len(scores.dtypes) <= MAX_NAMED_OPS else ""
        extent = f"**These totals are of a sample: {len(scores.dtypes)} of the {len(standard)} "
        extent += f"standard ops**{ops}"
    dtypes = of_all(name for r in reports if r.selection for name in r.selection.dtype)
    packages = ("tensorflow", "ai-edge-litert", "onnxruntime", "tf2onnx")
    versions = {name: of_all(r.environment.get(name) for r in reports) for name in packages}
    return (
        f"{extent}, in {dtypes or 'every dtype of the CPU'}. They were made on "
        f"{of_all(r.date[:10] for r in reports)} in the quick profile with seed 0, with "
        f"{', '.join(f'{name} {version}' for name, version in versions.items() if version)}, "
        f"on this CPU: {of_all(r.environment.get('cpu') for r in reports)}."
    )


def take_picture(chromium: str, html: Path, picture: Path) -> None:
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []  # It refuses to start otherwise.
    with tempfile.TemporaryDirectory() as profile:
        files = [f"--user-data-dir={profile}", f"--screenshot={picture}", html.resolve().as_uri()]
        subprocess.run(
            [chromium, *CHROMIUM_FLAGS, *as_root, *files], check=True, capture_output=True
        )


def for_publishing(result: Result) -> Result:
    """The result without a long script, and without the folders of the machine that ran it."""
    message = re.sub(r'"/[^"]*/(?=\w+\.py")', '"', result.message)
    detail = result.detail
    if detail and len(detail.script) > MAX_SCRIPT:
        detail = detail.changed(script="")
        message += "\nIts script is too long for this page, and is in the run's report."
    others = [for_publishing(other) for other in result.other_faults]
    return result.changed(message=message, detail=detail, other_faults=others)


def run_opdock(arguments: list[str], output: IO[str], **variables: str) -> int:
    command = [sys.executable, "-m", "opdock", *arguments]
    return subprocess.call(command, stdout=output, stderr=output, env=os.environ | variables)


if __name__ == "__main__":
    main()
