"""Symbolic shapes, such as `features + units, 4 * units`."""

import ast
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opdock.errors import PluginError

StaticShape = tuple[int | None, ...] | None
"""A shape as far as it is known: None stands for an unknown size, or an unknown rank."""

_ARITHMETIC = (
    ast.Expression,
    ast.BinOp,
    ast.Add,
    ast.Sub,
    ast.Mult,
    ast.FloorDiv,
    ast.Name,
    ast.Load,
)


class Dim:
    """One size: integer arithmetic on named sizes. It evaluates on ints and on tensors."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        try:
            tree = ast.parse(self.text, mode="eval")
        except SyntaxError:
            tree = None
        if tree is None or not all(map(_is_arithmetic, ast.walk(tree))):
            raise PluginError(
                f"size {self.text!r}: expected names and integers joined by +, -, * and //"
            )
        self.names = tuple(dict.fromkeys(n.id for n in ast.walk(tree) if isinstance(n, ast.Name)))
        self.is_name = isinstance(tree.body, ast.Name)
        self._code = compile(tree, "<shape>", "eval")

    def __call__(self, sizes: Mapping[str, Any]) -> Any:
        """The size, or None while one of its names is unknown."""
        if all(name in sizes for name in self.names):
            return eval(self._code, {"__builtins__": {}}, sizes)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Dim, (self.text,)


@dataclass(frozen=True)
class Signature:
    """A parsed shape. None in `dims` is any size; `rest` names any number of trailing sizes."""

    text: str
    dims: tuple[Dim | None, ...]
    rest: str | None

    def expand(self, ranks: Mapping[str, int]) -> tuple[Dim | None, ...] | None:
        """One entry per axis, or None while the length of `rest` is unknown."""
        if self.rest is None:
            return self.dims
        if self.rest not in ranks:
            return None
        return self.dims + tuple(parse_dim(f"{self.rest}_{i}") for i in range(ranks[self.rest]))


parse_dim = functools.cache(Dim)


@functools.cache
def parse_shape(text: str) -> Signature:
    parts = [part.strip() for part in text.split(",")] if text.strip() else []
    canonical = ", ".join(parts)
    rest = parts.pop()[1:] if parts and parts[-1].startswith("*") else None
    if rest is not None and not rest.isidentifier():
        raise PluginError(f"shape {text!r}: expected a name after *")
    return Signature(canonical, tuple(None if p == "?" else parse_dim(p) for p in parts), rest)


def show_shape(shape: tuple[Any, ...] | None) -> str:
    if shape is None:
        return "unknown"
    return "(" + ", ".join(str(size) if isinstance(size, int) else "?" for size in shape) + ")"


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return type(node.value) is int
    return isinstance(node, _ARITHMETIC)
