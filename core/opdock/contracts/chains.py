"""The steps from which the conformance kit draws chains, which are small generated models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from opdock.errors import PluginError

_T = TypeVar("_T")
MAX_RANK = 5


class Chain(Protocol):
    """A chain that is being drawn. Its tensors are those of a graph, and None is an open size."""

    rng: np.random.Generator

    def pick(self, *options: _T) -> _T: ...

    def chance(self, probability: float) -> bool: ...

    def size(self) -> int:
        """A length for a new axis. Mostly it is that of the others, so that a mix-up still runs."""

    def axis(self, x: Any) -> int:
        """One of the tensor's axes, counted from either end."""

    def axes(self, x: Any) -> list[int]:
        """The last axis, all axes, the spatial ones, or any."""

    def near(self, value: float) -> float:
        """Mostly the number that a rewrite looks for, and else one that it should not match."""

    def values(self, shape: Sequence[int], dtype: Any, kind: str = "") -> Any:
        """An array. `kind` is ordinary, round, positive, unit, tiny or large, or else is drawn."""

    def input(self, shape: Sequence[int | None], dtype: Any) -> Any:
        """A further input of the chain."""

    def weights(self, shape: Sequence[int], dtype: Any, kind: str = "") -> Any:
        """Mostly a constant, and else an input."""

    def constant(self, x: Any, kind: str = "") -> Any:
        """A constant of any shape that broadcasts with the tensor."""

    def operand(self, x: Any) -> Any:
        """A constant, an input or an earlier tensor, which broadcasts with this one."""

    def same(self, x: Any) -> Any:
        """Mostly the tensor itself, and else another of its shape."""


@dataclass(frozen=True)
class ChainStep:
    """`apply(chain, x)` adds ops to the tensor `x`, and returns their result.

    If it raises `ValueError`, as TensorFlow does for shapes that do not fit, it is drawn again.
    """

    name: str
    apply: Callable[[Chain, Any], Any]
    _: KW_ONLY
    ranks: Sequence[int] = (1, 2, 3, 4)
    takes: str = "float"
    """`float`, `int`, or both with a space between them."""
    aimed: int = 0
    """For a pattern that rewrites match: how many chains of each round are built around it."""

    def __post_init__(self) -> None:
        if not self.takes or set(self.takes.split()) - {"float", "int"}:
            raise PluginError(f"{self.name}: takes is {self.takes!r}, expected float, int or both")
        if not self.ranks or set(self.ranks) - set(range(MAX_RANK + 1)):
            raise PluginError(
                f"{self.name}: ranks is {self.ranks!r}, expected some of 0 to {MAX_RANK}"
            )


class ChainNode(NamedTuple):
    """A node of a chain's failing piece. An expected failure gets them as `attrs["nodes"]`."""

    op: str
    attrs: Mapping[str, Any]
    """A function, such as a loop's `body`, is the list of its nodes."""
    inputs: Sequence[Any]
    """The arrays that it got in the call that failed. A list of tensors or a handle is None."""
    sources: Sequence[str]
    """For each input, the op that gives it: `Const`, `Placeholder`, or one in the piece."""
