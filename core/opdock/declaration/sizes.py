"""Works out a call's named sizes, such as `units`, from the shapes of its inputs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opdock.declaration.shapes import Dim


class Axis(NamedTuple):
    """One axis of an input, as the equation `dim = size`."""

    dim: Dim
    size: Any
    label: str


class NamedSizes:
    """A size is an int, or a tensor if it is unknown until run time."""

    def __init__(self, maximum: Callable[[Any, int], Any]) -> None:
        self.values: dict[str, Any] = {}
        self.ranks: dict[str, int] = {}
        """How many axes each starred name stands for."""
        self.sources: dict[str, str] = {}
        """The input that each size or starred name was taken from, for error messages."""
        self._maximum = maximum

    def bind(self, name: str, size: Any, source: str) -> None:
        self.values[name], self.sources[name] = size, source

    def known(self) -> dict[str, int]:
        """The sizes that are known before run time."""
        return {name: int(size) for name, size in self.values.items() if is_known(size)}

    def solve(self, axes: Iterable[Axis]) -> None:
        """Find every size that these axes determine. It does not check that they agree.

        An axis with just one unknown name gives that name, which may leave another axis with
        just one. Axes that are a bare name go first, since errors are clearest against those.
        """
        bare_names_first = sorted(axes, key=lambda axis: not axis.dim.is_name)
        while solution := self._next_solution(bare_names_first):
            self.bind(*solution)

    def origins(self, names: Iterable[str]) -> str:
        """Where these sizes came from, as in "features=3 from x, units=4 from h"."""
        known, clauses = self.known(), []
        for name in dict.fromkeys(names):
            if name in self.values:
                value = f"={known[name]}" if name in known else ""
                clauses.append(f"{name}{value} from {self.sources.get(name, 'the attributes')}")
        return ", ".join(clauses)

    def _next_solution(self, axes: list[Axis]) -> tuple[str, Any, str] | None:
        for axis in axes:
            unknown = [name for name in axis.dim.names if name not in self.values]
            if len(unknown) == 1 and (size := self._solve_for(unknown[0], axis)) is not None:
                return unknown[0], size, axis.label
        return None

    def _solve_for(self, name: str, axis: Axis) -> Any:
        """The value of `name` that gives the axis its size, or None if `name` has no effect.

        The expression is taken to be a line, `offset + slope * name`, found by trying 0 and 1.
        If no value fits exactly, the nearest is given, and the later check of the shape fails.
        """
        if axis.dim.is_name:
            return axis.size
        offset = axis.dim({**self.values, name: 0})
        slope = axis.dim({**self.values, name: 1}) - offset
        if not is_known(slope):
            slope = self._maximum(slope, 1)  # The graph must not divide by 0.
        elif slope == 0:
            return None
        return self._maximum((axis.size - offset) // slope, 0)


def axes_of(label: str, dims: Iterable[Dim | None], sizes: Iterable[Any]) -> list[Axis]:
    """The axes for which the declaration has an expression and the input a size."""
    pairs = zip(dims, sizes, strict=False)  # A wrong rank is reported later.
    return [Axis(dim, size, label) for dim, size in pairs if dim is not None and size is not None]


def evaluate(dims: Iterable[Dim | None], sizes: Mapping[str, Any]) -> tuple[Any, ...]:
    """The size of each axis, or None where any size fits or a name is unknown."""
    return tuple(None if dim is None else dim(sizes) for dim in dims)


def is_known(size: Any) -> bool:
    """Whether a size is a number, and not None or a tensor."""
    return isinstance(size, int | np.integer)
