"""Programs written against a release keep working, and nothing becomes public by accident.

The folder public_surface/ has three kinds of list:

- documented.txt, by hand: what the manual promises. To make a name public, add it there.
- extend.txt, by hand: the tier for tools.
- released-*.txt, never edited: every name and signature of a release. For a new release, write
  one with `python core/tests/test_public_surface.py`.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import types
from pathlib import Path
from types import FunctionType, MethodType

import click
import pytest

import opdock
import opdock.extend
from opdock.cli import command
from opdock.contracts import hooks

LISTS = Path(__file__).with_name("public_surface")
MODULES = [
    "opdock",
    "opdock.extend",
    *(f"opdock.extend.{module.name}" for module in pkgutil.iter_modules(opdock.extend.__path__)),
    "opdock.fused",
    "opdock.recurrent",
    "opdock.testing",
    "opdock_conformance",
    "opdock_cudnn",
    "opdock_lstm",
    "opdock_optimizers",
    "opdock_runtimes",
    "opdock_tpu_embedding",
]


@functools.cache
def examples():
    """Objects for the attributes that `__init__` sets, and for classes that are only returned."""
    schema = opdock.ops.BlockLSTM.schema
    explanation = opdock.default_registry().explain("BlockLSTM")
    return {
        "opdock.Attr": schema.attributes["cell_clip"],
        "opdock.TypeAttr": schema.attributes["T"],
        "opdock.Schema": schema,
        "opdock.Invocation": explanation.request.call,
        "Explanation": explanation,
        "Candidate": explanation.candidates[0],
        "Plugin": explanation.candidates[0].plugin,
    }


@functools.cache
def commands_and_hooks():
    """Each flag and hook, as "command port --all" or "hook opdock_ops"."""
    found = {f"hook {name}" for name in vars(hooks) if name.startswith("opdock_")}
    context = click.Context(command)
    for name in command.list_commands(context):
        for parameter in command.get_command(context, name).params:
            found |= {f"command {name} {flag}" for flag in parameter.opts}
    return found


def listed(file):
    """The full names in a hand-written list."""
    names = []
    for line in (LISTS / file).read_text().splitlines():
        if line and not line.startswith("#"):
            owner, members = line.split(":")
            if owner == "hooks":
                prefix = "hook "
            else:
                prefix = f"{owner} " if owner.startswith("command ") else f"{owner}."
            names += [prefix + member for member in members.split()]
    return names


def released():
    """Each released name, with its signature or with ""."""
    lines = [line for file in LISTS.glob("released-*") for line in file.read_text().splitlines()]
    return [re.fullmatch(r"([^(]*)(.*)", line).groups() for line in lines]


def look_up(name):
    """The object of that name, or None if it has no value. Raises LookupError if it is gone."""
    if name.startswith(("command ", "hook ")):
        if name not in commands_and_hooks():
            raise LookupError(name)
        return None
    path, _, member = name.rpartition(".")
    if path in MODULES:
        owner = importlib.import_module(path)
    else:
        owner = look_up(path) if "." in path else type(examples()[path])
    if hasattr(owner, member):
        return getattr(owner, member)
    is_declared = any(member in inspect.get_annotations(b) for b in getattr(owner, "__mro__", ()))
    if not is_declared and not hasattr(examples().get(path), member):
        raise LookupError(name)
    return None


def signature_of(function):
    """Names, kinds and defaults. Annotations may improve without breaking anyone."""
    if inspect.isclass(function) and str(inspect.signature(function)) == "(*args, **kwargs)":
        # Before Python 3.11.9, an inherited `__new__` hides the `__init__` of a nearer base class.
        function = types.MethodType(function.__init__, function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if not parameter.name.startswith("_")
    ]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(parameters)))


def parse(signature):
    """The positional names in order, the keywords, each default's text, and the starred names."""
    without_reprs = re.sub(r"<[^<>]*(<[^<>]*>)?[^<>]*>", "...", signature)
    arguments = ast.parse(f"def f{without_reprs}: pass").body[0].args
    positional = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
    keywords = {argument.arg for argument in (*arguments.args, *arguments.kwonlyargs)}
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= zip((a.arg for a in arguments.kwonlyargs), arguments.kw_defaults, strict=True)
    texts = {name: ast.unparse(default) for name, default in defaults.items() if default}
    stars = {star for star, given in (("*", arguments.vararg), ("**", arguments.kwarg)) if given}
    return positional, keywords, texts, stars


def accepts_every_call(old, new):
    """Whether each call that fitted the old signature fits the new one, with the same defaults."""
    old_positional, old_keywords, old_defaults, old_stars = parse(old)
    positional, keywords, defaults, stars = parse(new)
    added = {*positional, *keywords} - {*old_positional, *old_keywords}
    return (
        positional[: len(old_positional)] == old_positional
        and keywords >= old_keywords
        and stars >= old_stars
        and defaults.items() >= old_defaults.items()
        and added <= defaults.keys()
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a=0, b=1, d=3, *, e=4, c=2)", True),
        ("(b, a=1, *, c=2)", False),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, b=5, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_a_signature_may_only_gain_optional_arguments(new, fits):
    assert accepts_every_call("(a, b=1, *, c=2)", new) == fits


def test_every_released_name_and_signature_still_works():
    changed = []
    for name, old in released():
        value = look_up(name)
        if old and not accepts_every_call(old, signature_of(value)):
            changed.append(f"{name}{old} is now {signature_of(value)}")
    assert not changed


@pytest.mark.parametrize("file", ["documented.txt", "extend.txt"])
def test_every_listed_name_exists(file):
    for name in listed(file):
        look_up(name)


def is_op_class(value):
    return inspect.isclass(value) and issubclass(value, opdock.Op) and value is not opdock.Op


def exported():
    modules = map(importlib.import_module, MODULES)
    return {f"{module.__name__}.{name}" for module in modules for name in module.__all__}


def test_nothing_is_exported_that_no_list_has():
    known = {*listed("documented.txt"), *listed("extend.txt"), *dict(released())}
    unlisted = (exported() | commands_and_hooks()) - known
    unlisted = sorted(name for name in unlisted if not is_op_class(look_up(name)))
    assert not unlisted, f"add to {LISTS}/documented.txt or extend.txt: {' '.join(unlisted)}"


def test_the_tier_for_tools_is_apart_from_the_documented_one():
    documented = listed("documented.txt")
    assert not [name for name in documented if name.startswith("opdock.extend")]
    assert not {*documented} & {*listed("extend.txt")}


def line_for_a_release(name):
    value = look_up(name)
    is_ours = getattr(value, "__module__", "").startswith("opdock")
    is_function = isinstance(value, FunctionType | MethodType) or (
        inspect.isclass(value) and not issubclass(value, BaseException | opdock.Op)
    )
    return name + signature_of(value) if is_ours and is_function else name


if __name__ == "__main__":
    for public in sorted({*listed("documented.txt"), *listed("extend.txt"), *exported()}):
        print(line_for_a_release(public))
