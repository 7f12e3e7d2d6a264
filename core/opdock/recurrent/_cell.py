"""What a recurrent cell tells the scan."""

from typing import Protocol, TypeAlias

import tensorflow as tf

Tensors: TypeAlias = tuple[tf.Tensor, ...]
"""A cell's weights, state or values."""


class Cell(Protocol):
    """One time step and its derivative.

    Within a step each sequence is a *column*: x is [features, batch], and a product reads
    `w @ x`. XLA's CPU kernels repack a product's right operand at every call, so the weights
    belong on the left. Columns must not affect one another.

    A cell holds settings but no tensors, and is hashable: equal cells share their compiled code.
    A frozen dataclass fits.
    """

    def arrange(self, weights: Tensors) -> Tensors:
        """The weights as `step` and `step_back` want them: transposed, cut or added just once."""

    def step(self, arranged: Tensors, x: tf.Tensor, state: Tensors) -> Tensors:
        """The step's values: first the next state, then what `step_back` or the caller needs."""

    def step_back(
        self, arranged: Tensors, x: tf.Tensor, state: Tensors, values: Tensors, grads: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The gradient of `state`, and the terms from which `gradients` gets the others.

        `grads` holds the gradients of the leading values: of the next state at least, and of
        every value that the scan returned.
        """

    def gradients(self, weights: Tensors, terms: Tensors) -> tuple[Tensors, tf.Tensor]:
        """The gradients of the weights and of x, from the terms of all steps at once.

        Here each step of each sequence is a *row*, also in the gradient of x. Rows past the end
        of a sequence hold zeros.
        """
