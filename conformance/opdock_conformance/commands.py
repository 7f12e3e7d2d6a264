"""The commands `opdock conform`, `opdock scoreboard` and `opdock new`."""

import signal
from pathlib import Path
from typing import Any, get_args

import click

from opdock.extend import check_writable, write_whole
from opdock_conformance.expectations import Finding
from opdock_conformance.options import CHECKS_VERSION, Options, Profile, StartMethod
from opdock_conformance.results import Report
from opdock_conformance.runner import Run
from opdock_conformance.settings import MAX_JOBS, Settings

_FILE = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(min=0, min_open=True)


# Each option is a field of `Settings`. The pytest plugin reads its own options from this list.
@click.command(context_settings={"show_default": True})
@click.option("--plugin", multiple=True, metavar="P", help="The kernels that P registered.")
@click.option("--op", multiple=True, metavar="OP", help="Only this op.")
@click.option("--kernel", multiple=True, metavar="K", help="Only kernels of this name.")
@click.option("--check", multiple=True, metavar="C", help="Such as values or modes.xla.")
@click.option("--dtype", multiple=True, metavar="T", help="Only this dtype, such as float16.")
@click.option("--device", metavar="D", help="Only on this device, such as /GPU:0 or /XPU:0.")
@click.option(
    "--model",
    type=click.Path(path_type=Path),
    metavar="MODEL",
    help="Judge the nodes of this graph file or Keras 3 file, with --kernel or --device.",
)
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME:SHAPE",
    help="The shape of one of the model's inputs, as in x:1,20,3.",
)
@click.option(
    "--profile", type=click.Choice(get_args(Profile)), default="quick", help="How many cases."
)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Chooses the cases' data.")
@click.option(
    "--checks-version",
    type=click.IntRange(1, CHECKS_VERSION),
    default=CHECKS_VERSION,
    help="Run the checks of this version.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1, MAX_JOBS), help="Workers. Default: one a core, up to 8."
)
@click.option("--timeout", type=_POSITIVE, default=Options.timeout, help="Seconds for one case.")
@click.option("--memory", type=_POSITIVE, default=Options.memory, help="GiB for one worker.")
@click.option(
    "--start-method",
    type=click.Choice(get_args(StartMethod)),
    default="auto",
    help="How workers start. auto is spawn with a device plugin or on macOS, and otherwise fork.",
)
@click.option(
    "--expected-failures", type=_FILE, help="A TOML file of expected failures and tolerances."
)
@click.option("--update-expected", is_flag=True, help="Rewrite that file from this run.")
@click.option(
    "--baseline", type=_FILE, help="Fail if a check that passed in this JSON report no longer does."
)
@click.option("--json", type=_FILE, help="Write the report as JSON.")
@click.option("--junit", type=_FILE, help="Write the report as JUnit XML.")
@click.option("--html", type=_FILE, help="Write the report as one HTML page.")
@click.option("--scripts", type=_FOLDER, help="Write a script for each failure here.")
def conform(**keywords: Any) -> None:
    """Judge kernels' shapes, values, gradients and placement. Exit 1 if one fails."""
    from opdock_conformance.reports import terminal

    settings = Settings(**keywords)
    try:
        with settings.start() as run:
            report = run.report(_findings_of(run), settings.update_expected)
    except KeyboardInterrupt:  # click would exit with 1, which says that a kernel failed.
        raise SystemExit(128 + signal.SIGINT) from None

    files = settings.report_files
    try:
        terminal.show(report, on_stderr=files.uses_stdout)
    finally:  # A closed pipe must not cost the files.
        unwritten = files.write(report)
        for message in unwritten:
            click.echo(f"opdock: {message}", err=True)
    raise SystemExit(_exit_code(report, settings, all_written=not unwritten))


def _findings_of(run: Run) -> list[Finding]:
    """After Ctrl-C it shows those that it has, since a run can take hours."""
    from opdock_conformance.reports import terminal

    findings, total = [], len(run.plan.tasks)
    try:
        for finding in terminal.track(run.findings(run.plan.tasks), total):
            findings.append(finding)
    except KeyboardInterrupt:
        if any(finding.result.status != "skipped" for finding in findings):
            report = run.report(findings)
            problem = f"interrupted after {len(findings)} of {total} checks, so no file is written"
            terminal.show(report.changed(problems=[*report.problems, problem]), on_stderr=True)
        raise
    return findings


def _exit_code(report: Report, settings: Settings, all_written: bool) -> int:
    if settings.device and report.judged_nothing:
        return 2
    if not report.ok:
        return 1
    return 0 if all_written else 2


@click.command()
@click.argument("reports", type=_FILE, nargs=-1, required=True, metavar="REPORT...")
@click.option("--html", type=_FILE, help="Write the scoreboard as one HTML page.")
def scoreboard(reports: tuple[Path, ...], html: Path | None) -> None:
    """Put saved JSON reports side by side: which op and dtype is right on which implementation."""
    from opdock_conformance.scoreboard import board, page, terminal

    if html:
        html = check_writable(html)
        if html in [report.resolve() for report in reports]:
            raise click.UsageError(f"--html {html} would replace one of the reports")
    scores = board.read(reports)
    try:
        terminal.show(scores)
    finally:
        if html:
            write_whole(html, page.render(scores))


@click.command()
@click.argument("name", type=click.Path(path_type=Path))
@click.option("--cpp", is_flag=True, help="Write a C++ op with its test, in place of a plugin.")
def new(name: Path, cpp: bool) -> None:
    """Write a plugin package into the folder NAME."""
    from opdock_conformance.scaffold import write_cpp_op, write_plugin

    click.echo(write_cpp_op(name) if cpp else write_plugin(name))
