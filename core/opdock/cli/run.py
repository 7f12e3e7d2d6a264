"""`opdock run`: become `python`, with the bridge waiting for the program to import TensorFlow."""

import json
import os
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import click

from opdock import bridge
from opdock.contracts.patches import ImportPatch
from opdock.registry.loading import ENTRY_POINT_GROUP
from opdock.registry.registry import default_registry

_STARTUP = Path(bridge.__file__).with_name("startup")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module's name.")
@click.option("-c", "is_code", is_flag=True, help="SCRIPT is Python code.")
@click.option("--no-gradients", is_flag=True, help="Leave TensorFlow's gradients as they are.")
@click.option(
    "--wait",
    type=click.FloatRange(min=0),
    default=bridge.DEFAULT_WAIT,
    show_default=True,
    metavar="SECONDS",
    help="The longest that a node waits for another, as a Recv does for its Enqueue.",
)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.pass_obj
def run(
    environment: Mapping[str, str] | None,
    is_module: bool,
    is_code: bool,
    no_gradients: bool,
    wait: float,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run a Python program with the registry's kernels installed.

    All that follows SCRIPT is the program's own. A SCRIPT of - is read from standard input.
    """
    if is_module and is_code:
        raise click.UsageError("-m and -c exclude each other")
    plugins = metadata.entry_points(group=ENTRY_POINT_GROUP)
    patches = default_registry().collect("opdock_import_patches", ImportPatch)
    settings = {
        "prefix": sys.prefix,
        "packages": sorted({"opdock", *(point.module.partition(".")[0] for point in plugins)}),
        "patched": sorted({name for _, patch in patches for name in patch.modules}),
        "options": {"gradients": not no_gradients, "wait": wait},
    }
    given = os.environ if environment is None else environment
    path = dict.fromkeys([str(_STARTUP), *_entries(given.get("PYTHONPATH"))])
    variables = {**given, "PYTHONPATH": os.pathsep.join(path), "OPDOCK_RUN": json.dumps(settings)}
    mode = "-m" if is_module else "-c" if is_code else "--"
    os.execve(sys.executable, [sys.executable, mode, script, *args], variables)


def _entries(path: str | None) -> list[str]:
    return path.split(os.pathsep) if path else []
