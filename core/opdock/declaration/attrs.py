"""Attributes: each is a field of the op's pydantic model and a setter on its builder."""

import functools
from collections.abc import Callable, Sequence
from types import EllipsisType, MethodType
from typing import Annotated, Any, Generic, Literal, Protocol, Self, TypeVar, overload

from pydantic import (
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from opdock.declaration.autograph import unconverted
from opdock.declaration.dtypes import dtype_name
from opdock.errors import SchemaError


class _Builder(Protocol):
    def __replace__(self, /, **attrs: Any) -> Self: ...


T = TypeVar("T")
OpT = TypeVar("OpT", bound=_Builder)


class Attr(Generic[T]):
    """An attribute. A default of `...` makes it required; the kit also tries `samples`."""

    name: str
    annotation: Any

    def __init__(self, default: T | EllipsisType, doc: str = "", *, samples: Sequence[T] = ()):
        self.default = default
        self.doc = doc
        self.samples = tuple(samples)

    def __set_name__(self, owner: type, name: str) -> None:
        self.__dict__.setdefault("name", name)

    @overload
    def __get__(self, builder: None, owner: type) -> Self: ...
    @overload
    def __get__(self, builder: OpT, owner: type) -> Callable[[T], OpT]: ...
    def __get__(self, builder: _Builder | None, owner: type) -> Any:
        return self if builder is None else MethodType(self._setter, builder)

    @property
    def required(self) -> bool:
        return self.default is ...

    @property
    def field_type(self) -> Any:
        return Annotated[self.annotation, WrapValidator(_as_python)]

    def validate(self, op: str, value: object) -> Any:
        """The value as a builder holds it. Raises `SchemaError` if it does not fit."""
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            expected = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise SchemaError(
                f"{op}: attribute {self.name} is {value!r:.200}: {expected}"
            ) from None

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        config = ConfigDict(strict=True, arbitrary_types_allowed=True)
        return TypeAdapter(self.field_type, config=config)

    @functools.cached_property
    def _setter(self) -> Callable[[Any, T], Any]:
        def setter(builder: OpT, value: T) -> OpT:
            return builder.__replace__(**{self.name: value})

        setter.__name__, setter.__doc__ = self.name, self.doc
        return unconverted(setter)


class TypeAttr(Attr[Any]):
    """A dtype attribute. It is inferred if an input has it. With no `allowed`, any dtype fits."""

    def __init__(self, *allowed: str, default: str | EllipsisType = ..., doc: str = "") -> None:
        super().__init__(default, doc, samples=allowed)
        self.allowed = allowed
        names: Any = Literal.__getitem__(allowed) if allowed else str
        self.annotation = Annotated[names, BeforeValidator(dtype_name)]


def _as_python(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate strictly, but take arrays, lists and bytes for the Python values that they mean."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list):
        value = tuple(value)
    try:
        return validate(value)
    except ValidationError:
        if not any(isinstance(v, bytes) for v in (value if isinstance(value, tuple) else [value])):
            raise
        return validate(_decoded(value))


def _decoded(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_decoded, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
