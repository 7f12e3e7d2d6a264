"""A kernel's parameters: the annotations that declare them, and what is read from those."""

import ast
import inspect
import typing
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from opdock.errors import PluginError

DTYPES = ("float32", "float64", "int8", "uint8", "int32", "int64", "bool")
_SCALARS = {float: "float32", int: "int64", bool: "bool"}


@dataclass(frozen=True)
class _Declaration:
    shape: str
    """Sizes as Python expressions, such as "rows, 2 * columns". "*name" is any shape."""
    dtype: str = "float32"
    _: KW_ONLY
    when: str | None = None
    """A condition on the scalar parameters, without which the function gets an empty array."""


@dataclass(frozen=True)
class Input(_Declaration):
    """A tensor that the function reads. If `when` is false, any tensor of its dtype will do."""


@dataclass(frozen=True)
class Output(_Declaration):
    """A new tensor, which the function must fill. If `when` is false, it is the scalar 0."""


@dataclass(frozen=True)
class Variable(_Declaration):
    """A resource variable that the function updates in place, under the variable's lock."""

    _: KW_ONLY
    sparse: bool = False
    """Only some rows change. As after a sparse op, reads of the variable then take copies."""


@dataclass(frozen=True)
class Parameter:
    name: str
    declared: _Declaration
    is_scalar: bool = False

    @property
    def any_shape(self) -> str | None:
        """The name after the star, if the function gets this tensor flattened."""
        shape = self.declared.shape.strip()
        return shape[1:] if shape.startswith("*") else None

    @property
    def sizes(self) -> list[str]:
        """The expression for each axis."""
        listed = ast.parse(f"[{self.declared.shape}]", mode="eval").body
        assert isinstance(listed, ast.List)
        return [ast.unparse(size) for size in listed.elts]


@dataclass(frozen=True)
class Signature:
    parameters: tuple[Parameter, ...]
    """In the function's order."""

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        hints = typing.get_type_hints(function, include_extras=True)
        names = inspect.signature(function).parameters
        signature = cls(tuple(_parameter(function, name, hints.get(name)) for name in names))
        signature._check_names(function)
        return signature

    @property
    def variables(self) -> list[Parameter]:
        return self._of_kind(Variable)

    @property
    def inputs(self) -> list[Parameter]:
        """The inputs of the op: variables first, then tensors and scalars."""
        return self.variables + self._of_kind(Input)

    @property
    def outputs(self) -> list[Parameter]:
        return self._of_kind(Output)

    def _of_kind(self, kind: type) -> list[Parameter]:
        return [each for each in self.parameters if isinstance(each.declared, kind)]

    def _check_names(self, function: Callable[..., Any]) -> None:
        """Raise if a shape uses a name that no input defines."""
        known = {each.name for each in self.inputs}
        for each in self.inputs:
            if not each.declared.when:
                known |= {each.any_shape} if each.any_shape else set(each.sizes)
        for each in self.parameters:
            expression = ast.parse(f"[{each.declared.shape}], {each.declared.when}")
            used = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
            if unknown := used - known:
                raise PluginError(
                    f"{function.__name__}: the shape of {each.name} uses {min(unknown)!r}, "
                    "expected a scalar parameter or a size that stands alone in an input's shape"
                )


def _parameter(function: Callable[..., Any], name: str, hint: Any) -> Parameter:
    if hint in _SCALARS:
        return Parameter(name, Input("", _SCALARS[hint]), is_scalar=True)
    where = f"{function.__name__}: {name}"
    declared = [item for item in typing.get_args(hint) if isinstance(item, _Declaration)]
    if len(declared) != 1:
        raise PluginError(
            f"{where} is annotated with {hint!r}, expected float, int, bool, "
            "or Annotated[Array, ...] with fused.Input, fused.Output or fused.Variable"
        )
    parameter = Parameter(name, declared[0])
    if parameter.declared.dtype not in DTYPES:
        raise PluginError(
            f"{where} has dtype {parameter.declared.dtype!r}, expected one of {', '.join(DTYPES)}"
        )
    try:
        is_plain = not any(size.startswith("*") for size in parameter.sizes)
    except SyntaxError:
        is_plain = False
    if not is_plain and not (parameter.any_shape or "").isidentifier():
        raise PluginError(
            f"{where} has shape {parameter.declared.shape!r}, "
            "expected sizes such as 'rows, 2 * columns', or '*name' alone"
        )
    return parameter
