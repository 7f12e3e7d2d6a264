"""The packed buffer as named weights, in numpy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, get_args

import numpy as np
import numpy.typing as npt

from opdock import Array, SchemaError
from opdock_cudnn.geometry import GATES, Dims, Direction, Geometry, InputMode, RnnMode


class Gate(NamedTuple):
    """Before its activation, a gate is `x @ w.T + w_bias` and `h @ r.T + r_bias`."""

    w: Array
    """[units, the layer's input width]; without columns where the input is skipped."""
    r: Array
    """[units, the width of h]"""
    w_bias: Array
    r_bias: Array


class LayerWeights(NamedTuple):
    """One direction of one layer."""

    layer: int
    reverse: bool
    gates: Mapping[str, Gate]
    """By name: i, f, g and o for an LSTM; r, z and n for a GRU; h otherwise."""
    projection: Array | None = None
    """[num_proj, units]"""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The model that a buffer belongs to. The fields are those of CudnnRNNParamsSize."""

    num_layers: int
    num_units: int
    input_size: int
    rnn_mode: RnnMode = "lstm"
    input_mode: InputMode = "linear_input"
    direction: Direction = "unidirectional"
    num_proj: int = 0

    def __post_init__(self) -> None:
        choices = {"rnn_mode": RnnMode, "input_mode": InputMode, "direction": Direction}
        for name, literal in choices.items():
            allowed = get_args(literal)
            self._require(name, getattr(self, name) in allowed, f"one of {', '.join(allowed)}")
        for name in ("num_layers", "num_units", "input_size", "num_proj"):
            size, least = getattr(self, name), 0 if name == "num_proj" else 1
            fits = isinstance(size, int | np.integer) and int(size) >= least
            self._require(name, fits, f"an int from {least}")
        units = f"num_units = {self.num_units}"
        self._require("num_proj", self._geometry.num_proj <= self.num_units, f"at most {units}")
        if self.input_mode == "skip_input":
            self._require("input_size", self.input_size == self.num_units, f"{units} to skip it")

    @property
    def size(self) -> int:
        """The number of elements in the buffer."""
        return int(self._geometry.size)

    def unpack(self, params: npt.ArrayLike) -> list[LayerWeights]:
        """The weights of each layer, forward before reverse. They are views of an array given."""
        flat = np.asarray(params)
        if flat.ndim != 1 or flat.size < self.size:
            raise SchemaError(
                f"{self}: params has shape {flat.shape}, expected a vector of at least {self.size}"
            )
        weight_shapes, bias_shapes = self._shapes
        shapes = weight_shapes + bias_shapes
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes]))
        pieces = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
        weights, biases = iter(pieces), iter(pieces[len(weight_shapes) :])
        return [self._next_layer(*place, weights, biases) for place in self._places]

    def pack(self, layers: Sequence[LayerWeights]) -> Array:
        """The inverse of `unpack`."""
        by_place = {(weights.layer, weights.reverse): weights for weights in layers}
        if len(layers) != len(self._places) or by_place.keys() != set(self._places):
            given = [(weights.layer, weights.reverse) for weights in layers]
            raise SchemaError(f"{self}: got the (layer, reverse) {given}, expected {self._places}")
        pairs = [self._labelled(by_place[place]) for place in self._places]
        pieces = [piece for side in zip(*pairs, strict=True) for own in side for piece in own]
        weight_shapes, bias_shapes = self._shapes
        for (label, piece), shape in zip(pieces, weight_shapes + bias_shapes, strict=True):
            if np.shape(piece) != shape:
                raise SchemaError(f"{self}: {label} has shape {np.shape(piece)}, expected {shape}")
        return np.concatenate([np.ravel(piece) for _, piece in pieces])

    @property
    def _geometry(self) -> Geometry:
        sizes = (self.num_layers, self.num_units, self.input_size)
        return Geometry.of(vars(self), *map(int, sizes))

    @property
    def _shapes(self) -> tuple[list[Dims], list[Dims]]:
        geometry = self._geometry
        return geometry.canonical_shapes(geometry.weight_count, geometry.bias_count)

    @property
    def _places(self) -> list[tuple[int, bool]]:
        ways = (False, True)[: self._geometry.directions]
        return [(layer, reverse) for layer in range(self.num_layers) for reverse in ways]

    def _next_layer(
        self, layer: int, reverse: bool, weights: Iterator[Array], biases: Iterator[Array]
    ) -> LayerWeights:
        names = GATES[self.rnn_mode]
        kinds = [[next(source) for _ in names] for source in (weights, weights, biases, biases)]
        gates = dict(zip(names, map(Gate, *kinds), strict=True))
        projection = next(weights) if self._geometry.projects else None
        return LayerWeights(layer, reverse, gates, projection)

    def _labelled(self, weights: LayerWeights) -> tuple[list[tuple[str, Array]], ...]:
        """A layer's matrices and its biases in the buffer's order, with names for errors."""
        where = f"{'reverse ' if weights.reverse else ''}layer {weights.layer}"
        names = GATES[self.rnn_mode]
        if set(weights.gates) != set(names):
            raise SchemaError(f"{self}: {where} has gates {tuple(weights.gates)}, expected {names}")
        if (weights.projection is not None) != bool(self._geometry.projects):
            mistake = "lacks its" if weights.projection is None else "has an unexpected"
            raise SchemaError(f"{self}: {where} {mistake} projection")
        w, r, w_bias, r_bias = (
            [(f"{kind} of gate {n} in {where}", getattr(weights.gates[n], kind)) for n in names]
            for kind in Gate._fields
        )
        if weights.projection is not None:
            r.append((f"the projection of {where}", weights.projection))
        return w + r, w_bias + r_bias

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise SchemaError(f"Layout: {name} is {getattr(self, name)!r}, expected {expected}")
