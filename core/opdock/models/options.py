"""The options of `inspect` and `port` that only some kinds of model can use."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from opdock.contracts.model_report import ModelError

_OPEN_SIZES = ("?", "-1", "None")

_Size = Annotated[int, Field(ge=-1, lt=2**63), AfterValidator(lambda n: None if n == -1 else n)]
_Names = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
]


class PortOptions(BaseModel, frozen=True, extra="forbid"):
    """One that was not given is empty. Its title is its flag, and its description the help."""

    outputs: _Names = Field(
        default=(),
        title="--output",
        description="Keep only what this tensor needs. May be repeated.",
    )
    inputs: dict[str, tuple[_Size | None, ...]] = Field(
        default={},
        title="--input",
        description="Fix an input's shape, as in x:1,20,3. A size of ? is open. May be repeated.",
    )
    tags: _Names = Field(
        default=(),
        title="--tags",
        description="Keep only the SavedModel's graph with these tags, as in serve or serve,gpu.",
    )
    weights: Path | None = Field(
        default=None, title="--weights", description="The weights for a Keras architecture."
    )
    custom_objects: dict[str, Any] = Field(
        default={},
        title="--custom-objects",
        description="A Python file to run, whose classes and functions a Keras model may use.",
    )

    @classmethod
    def checked(cls, **options: Any) -> Self:
        """Convert the arguments as a caller gave them, or raise `ModelError`."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            name, *keys = first["loc"]
            place = f"{name}{''.join(f'[{key!r}]' for key in keys)}"
            raise ModelError(f"{place} is {first['input']!r:.200}: {first['msg']}") from None

    def given(self, usable: Collection[str], path: Path, kind: str) -> dict[str, Any]:
        """Return the options that were given, or raise if this kind of model cannot use one."""
        flags = {name: str(field.title) for name, field in type(self).model_fields.items()}
        given = {name: value for name, value in self if value}
        for name in given:
            if name not in usable:
                takes = ", ".join(flag for option, flag in flags.items() if option in usable)
                raise ModelError(
                    f"{path} is a {kind} model, which cannot use {flags[name]} ({name}=)"
                    + (f"; it takes {takes}" if takes else "")
                )
        return given


def checked_shapes(inputs: Mapping[str, Any] | Iterable[str]) -> Mapping[str, Any]:
    """Return the shapes of `--input` by name."""
    named = inputs if isinstance(inputs, Mapping) else parse_shapes(inputs)
    return PortOptions.checked(inputs=named).inputs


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
