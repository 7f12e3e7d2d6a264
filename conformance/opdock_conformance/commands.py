"""The commands `opdock conform` and `opdock new`."""

import re
import signal
from pathlib import Path
from typing import Any

import click

from opdock_conformance.options import Options

_FILE = click.Path(dir_okay=False, path_type=Path)
_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.command()
@click.option(
    "--plugin", "plugins", multiple=True, metavar="P", help="The kernels that P registered."
)
@click.option("--op", "ops", multiple=True, metavar="OP", help="Only this op.")
@click.option("--kernel", "kernels", multiple=True, metavar="K", help="Only kernels of this name.")
@click.option("--check", "checks", multiple=True, metavar="C", help="Such as values or modes.xla.")
@click.option("--device", metavar="D", help="Only on this device, such as /GPU:0 or /XPU:0.")
@click.option("--profile", type=click.Choice(["quick", "full"]), default="quick", show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option(
    "-j", "--jobs", type=click.IntRange(1, 256), help="Workers. Default: one a core, up to 8."
)
@click.option(
    "--timeout", type=_POSITIVE, default=Options.timeout, show_default=True, help="Seconds a case."
)
@click.option(
    "--memory", type=_POSITIVE, default=Options.memory, show_default=True, help="GiB a worker."
)
@click.option("--expected-failures", type=_FILE, help="A TOML file of checks that must fail.")
@click.option("--update-expected", is_flag=True, help="Rewrite that file from this run.")
@click.option("--json", "json_file", type=_FILE, help="Write the report as JSON.")
@click.option("--junit", "junit_file", type=_FILE, help="Write it as JUnit XML.")
@click.option("--html", "html_file", type=_FILE, help="Write it as one HTML page.")
@click.option(
    "--scripts",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write a script for each failure here.",
)
def conform(
    jobs: int | None,
    expected_failures: Path | None,
    update_expected: bool,
    json_file: Path | None,
    junit_file: Path | None,
    html_file: Path | None,
    scripts: Path | None,
    **options: Any,
) -> None:
    """Judge kernels' shapes, values, gradients and placement. Exit 1 if one fails."""
    from opdock.extend import check_writable, write_whole
    from opdock_conformance.expected_file import ExpectedFile
    from opdock_conformance.reports import junit, page, terminal
    from opdock_conformance.runner import Run

    if update_expected and not expected_failures:
        raise click.UsageError("--update-expected needs --expected-failures FILE")
    for path in (json_file, junit_file, html_file, update_expected and expected_failures):
        if path:
            check_writable(path)
    file = (
        ExpectedFile(expected_failures, may_be_new=update_expected) if expected_failures else None
    )
    try:
        with Run(Options(**options), jobs=jobs, expected=file) as run:
            findings = list(terminal.track(run.findings(run.plan.tasks), len(run.plan.tasks)))
            if update_expected:
                run.update_expected(findings)
            report = run.report(findings)
    except KeyboardInterrupt:  # click would exit with 1, which says that a kernel failed.
        raise SystemExit(128 + signal.SIGINT) from None

    if json_file:
        write_whole(json_file, report.model_dump_json(indent=1) + "\n")
    if junit_file:
        write_whole(junit_file, junit.render(report))
    if html_file:
        write_whole(html_file, page.render(report))
    for result in report.failures:
        if scripts and result.detail:
            scripts.mkdir(parents=True, exist_ok=True)
            name = re.sub(r"\W", "_", result.id)
            write_whole(scripts / f"{name}.py", result.detail.script)
    terminal.show(report)
    raise SystemExit(0 if report.ok else 1)


@click.command()
@click.argument("name", type=click.Path(path_type=Path))
def new(name: Path) -> None:
    """Write a plugin package into the folder NAME."""
    from opdock_conformance.scaffold import write_plugin

    click.echo(write_plugin(name))
