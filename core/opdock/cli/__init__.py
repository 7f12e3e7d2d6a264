"""The `opdock` command. Exit 0: all is well. 1: it found a failure. 2: it could not run."""

import functools
import os
import sys
import warnings
from typing import NoReturn

import click

from opdock.cli import lookup, models, run
from opdock.errors import OpdockError, did_you_mean
from opdock.registry.registry import default_registry


class _Commands(click.Group):
    """The core's commands, and those that plugins add."""

    @functools.cached_property
    def _all(self) -> dict[str, click.Command]:
        added = default_registry().collect("opdock_commands", click.Command)
        return {**{str(command.name): command for _, command in added}, **self.commands}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._all)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._all and not ctx.resilient_parsing:
            ctx.fail(f"there is no command {cmd_name!r}{did_you_mean(cmd_name, self._all)}")
        return self._all.get(cmd_name)


@click.group(
    cls=_Commands,
    commands=[
        lookup.list_ops,
        lookup.show,
        lookup.plugins,
        lookup.explain,
        run.run,
        models.inspect,
        models.port,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="opdock")
def command() -> None:
    """The conformance suite and op registry for TensorFlow."""


def main() -> NoReturn:
    environment = dict(os.environ)  # Unchanged, for the program that `run` starts.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The commands name broken plugins themselves.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        default_registry()
    try:
        command(prog_name="opdock", obj=environment)
    except (OpdockError, OSError) as error:
        click.echo(f"opdock: {error}", err=True)
    sys.exit(2)
