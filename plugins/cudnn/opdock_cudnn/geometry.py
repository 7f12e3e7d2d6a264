"""Where everything sits in cuDNN's packed buffer.

Sizes may be tensors, as they are in a graph that knows them only at run time. So all of this is
arithmetic, and nothing branches on a size.
"""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

RnnMode: TypeAlias = Literal["rnn_relu", "rnn_tanh", "lstm", "gru"]
InputMode: TypeAlias = Literal["linear_input", "skip_input", "auto_select"]
Direction: TypeAlias = Literal["unidirectional", "bidirectional"]

Dims: TypeAlias = tuple[Any, ...]

GATES: Mapping[str, tuple[str, ...]] = {
    "rnn_relu": ("h",),
    "rnn_tanh": ("h",),
    "lstm": ("i", "f", "g", "o"),
    "gru": ("r", "z", "n"),
}
DIRECTIONS: Mapping[str, int] = {"unidirectional": 1, "bidirectional": 2}

MASK_SEED_DIGITS = 8
"""The portable kernel's `reserve_space` is the seed of its dropout masks, in this many digits."""


@dataclass(frozen=True)
class Geometry:
    """The buffer holds the matrices of every pass, then the biases of every pass.

    A pass is one direction of one layer. Its matrices are W for each gate, R for each gate and
    the projection, and its biases are those of W and then those of R.
    """

    rnn_mode: str
    input_mode: str
    direction: str
    layers: Any
    units: Any
    features: Any
    num_proj: int

    @classmethod
    def of(cls, attrs: Mapping[str, Any], layers: Any, units: Any, features: Any) -> Self:
        """The geometry of an op with these attributes. Only an LSTM heeds `num_proj`."""
        mode = attrs["rnn_mode"]
        num_proj = attrs.get("num_proj", 0) if mode == "lstm" else 0
        return cls(mode, attrs["input_mode"], attrs["direction"], layers, units, features, num_proj)

    @property
    def gates(self) -> int:
        return len(GATES[self.rnn_mode])

    @property
    def directions(self) -> int:
        return DIRECTIONS[self.direction]

    @property
    def passes(self) -> Any:
        return self.layers * self.directions

    @property
    def width(self) -> Any:
        """The width of h."""
        return self.num_proj or self.units

    @property
    def projects(self) -> Any:
        """1 or 0. To cuDNN, a projection as wide as the cell is none."""
        return 1 - _one_if_equal(self.num_proj, self.units) if self.num_proj else 0

    @property
    def skips(self) -> Any:
        """1 if the first layer adds its input to the gates as it is, else 0."""
        if self.input_mode == "auto_select":
            return _one_if_equal(self.features, self.units)
        return int(self.input_mode == "skip_input")

    @property
    def weight_count(self) -> Any:
        return self.bias_count + self.passes * self.projects

    @property
    def bias_count(self) -> Any:
        return self.passes * 2 * self.gates

    @property
    def layer_bias_size(self) -> Any:
        return self.directions * 2 * self.gates * self.units

    @property
    def size(self) -> Any:
        """The number of elements in the whole buffer."""
        upper = (self.layers - 1) * self.layer_matrix_size(first=False)
        return self.layer_matrix_size(first=True) + upper + self.layers * self.layer_bias_size

    def stacked_shapes(self, *, first: bool) -> tuple[Dims, Dims, Dims]:
        """A pass's W and R, with the gates one below the other, and its projection."""
        columns = self.features * (1 - self.skips) if first else self.directions * self.width
        rows = self.gates * self.units
        return (rows, columns), (rows, self.width), (self.num_proj * self.projects, self.units)

    def layer_matrix_size(self, *, first: bool) -> Any:
        shapes = self.stacked_shapes(first=first)
        return self.directions * sum(rows * columns for rows, columns in shapes)

    def canonical_shapes(self, weights: int, biases: int) -> tuple[list[Dims], list[Dims]]:
        """The shapes in lists of these lengths, which are known even where no size is."""
        passes = biases // (2 * self.gates)
        shapes: list[Dims] = []
        for index in range(passes):
            w, r, projection = self.stacked_shapes(first=index < self.directions)
            shapes += [(self.units, w[1])] * self.gates + [(self.units, r[1])] * self.gates
            shapes += [projection] if weights > biases else []
        return shapes, [(self.units,)] * biases


def _one_if_equal(a: Any, b: Any) -> Any:
    """1 if the sizes are equal, else 0. It is a tensor if either size is one."""
    if isinstance(a, numbers.Integral) and isinstance(b, numbers.Integral):
        return int(a == b)

    import tensorflow as tf  # Deferred: listing ops imports this module.

    difference = a - b
    return tf.cast(tf.equal(difference, 0), difference.dtype)
