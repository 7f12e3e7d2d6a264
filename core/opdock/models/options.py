"""The options of `inspect` and `port` that only some kinds of model can use."""

import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

from opdock.contracts.model_report import ModelError

FLAGS = {
    "outputs": "--output",
    "inputs": "--input",
    "tags": "--tags",
    "weights": "--weights",
    "custom_objects": "--custom-objects",
}
_OPEN_SIZES = ("?", "-1", "None")


@dataclass(frozen=True)
class Options:
    """The options in one form each. One that was not given is empty."""

    outputs: tuple[str, ...] = ()
    inputs: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    weights: Path | None = None
    custom_objects: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def checked(
        cls,
        outputs: Iterable[str] | None,
        inputs: Mapping[str, Any] | None,
        tags: Iterable[str] | None,
        weights: str | PathLike[str] | None,
        custom_objects: Mapping[str, Any] | None,
    ) -> Self:
        """Convert the arguments as a caller gave them, or raise `ModelError`."""
        if weights is not None and not isinstance(weights, str | PathLike):
            raise ModelError(f"weights is a {type(weights).__name__}, expected the path of a file")
        shapes = _by_name("inputs", inputs)
        return cls(
            outputs=_names("outputs", outputs),
            inputs={name: _shape(name, shape) for name, shape in shapes.items()},
            tags=_names("tags", tags),
            weights=None if weights is None else Path(weights),
            custom_objects=_by_name("custom_objects", custom_objects),
        )

    def given(self, usable: Collection[str], path: Path, kind: str) -> dict[str, Any]:
        """Return the options that were given, or raise if this kind of model cannot use one."""
        given = {name: getattr(self, name) for name in FLAGS if getattr(self, name)}
        for name in given:
            if name not in usable:
                takes = ", ".join(flag for option, flag in FLAGS.items() if option in usable)
                raise ModelError(
                    f"{path} is a {kind} model, which cannot use {FLAGS[name]} ({name}=)"
                    + (f"; it takes {takes}" if takes else "")
                )
        return given


def parse_shapes(texts: Iterable[str]) -> dict[str, list[int | None]]:
    """Read values of `--input NAME:SHAPE`, or raise `ModelError`."""
    shapes: dict[str, list[int | None]] = {}
    for text in texts:
        name, _, shape = text.rpartition(":")
        sizes = re.findall(r"[^,x\s]+", shape.strip("[]() "))
        if not name or not all(size.isdecimal() or size in _OPEN_SIZES for size in sizes):
            raise ModelError(f"{text!r} is not NAME:SHAPE, such as x:1,20,3 or x:?,20,3")
        if name in shapes:
            raise ModelError(f"{name} is given twice")
        shapes[name] = [None if size in _OPEN_SIZES else int(size) for size in sizes]
    return shapes


def _names(option: str, names: Iterable[str] | None) -> tuple[str, ...]:
    if names is None:
        return ()
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) and name for name in listed):
        raise ModelError(f"{option} is {names!r:.200}, expected a list of names")
    return tuple(dict.fromkeys(map(str, listed)))


def _by_name(option: str, mapping: Mapping[str, Any] | None) -> dict[str, Any]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping) or not all(isinstance(name, str) for name in mapping):
        raise ModelError(f"{option} is {mapping!r:.200}, expected a dict whose keys are names")
    return dict(mapping)


def _shape(name: str, shape: Any) -> tuple[int | None, ...]:
    def is_size(size: Any) -> bool:
        return size is None or (isinstance(size, numbers.Integral) and -1 <= int(size) < 2**63)

    try:
        sizes = list(shape)
    except (TypeError, ValueError):  # The second is a TensorShape of unknown rank.
        sizes = None
    if sizes is None or isinstance(shape, str) or not all(map(is_size, sizes)):
        raise ModelError(
            f"the shape of the input {name} is {shape!r:.200}, expected a list of sizes, "
            "with None for one that stays open"
        )
    return tuple(None if size in (None, -1) else int(size) for size in sizes)
