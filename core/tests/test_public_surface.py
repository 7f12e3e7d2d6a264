"""Programs written against a release keep working, so a change to these names must be seen.

`python core/tests/test_public_surface.py` rewrites the pinned list. Lines may be added to it, and
a signature may gain an optional argument at its end; any other difference is a break.
"""

import importlib
import inspect
import re
from pathlib import Path

import click

import opdock
from opdock.cli import command
from opdock.contracts import hooks

PINNED = Path(__file__).with_name("public_surface.txt")
PACKAGES = [
    "opdock",
    "opdock.recurrent",
    "opdock_lstm",
    "opdock_optimizers",
    "opdock_cudnn",
    "opdock_tpu_embedding",
    "opdock_conformance",
]


def signature(fn):
    """Names, kinds and defaults. Annotations may improve without breaking anyone."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(fn).parameters.values()
        if not parameter.name.startswith("_")
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("opdock")]
    if any("__init__" in vars(base) or "_fields" in vars(base) for base in own):
        yield name + signature(cls)
    else:
        yield name
    names = {n for base in own for n in (*vars(base), *inspect.get_annotations(base))}
    for member in sorted(n for n in names if not n.startswith(("_", "model_"))):
        value = getattr(cls, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield f"{name}.{member}{signature(value) if is_method else ''}"


def surface():
    for package in map(importlib.import_module, PACKAGES):
        for short in sorted(package.__all__):
            name, value = f"{package.__name__}.{short}", getattr(package, short)
            if not inspect.isclass(value):
                yield name + (signature(value) if inspect.isfunction(value) else "")
            elif issubclass(value, opdock.Op) and value is not opdock.Op:
                yield name  # Its names are TensorFlow's, and are held against the OpDef.
            else:
                yield from members(name, value)
    yield from (f"hook {name}" for name in sorted(vars(hooks)) if name.startswith("opdock_"))
    context = click.Context(command)
    for name in command.list_commands(context):
        parameters = command.get_command(context, name).params
        yield from (f"command {name} {flag}" for parameter in parameters for flag in parameter.opts)


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
