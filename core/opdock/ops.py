"""The builder class of every op, by name: `ops.BlockLSTM`, `ops.MatMul`."""

import typing as _typing  # Each name without an underscore would hide an op: `Any` is one.

from opdock.registry.registry import default_registry as _default_registry


def __getattr__(name: str) -> _typing.Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _default_registry().op(name)


def __dir__() -> list[str]:
    return [op.schema.name for op in _default_registry().ops()]
