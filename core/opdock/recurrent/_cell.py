"""What a recurrent cell tells the scan."""

from typing import Protocol, TypeAlias

import tensorflow as tf

Tensors: TypeAlias = tuple[tf.Tensor, ...]


class Cell(Protocol):
    """One time step and its derivative.

    Apart from the weights, every tensor is a matrix with one row per sequence, and rows do not
    affect each other. A cell holds settings but no tensors, and is hashable: equal cells share
    their compiled code. A frozen dataclass fits.
    """

    def step(self, weights: Tensors, x: tf.Tensor, state: Tensors) -> Tensors:
        """The step's values: first the next state, then what `step_back` or the caller needs."""

    def step_back(
        self, weights: Tensors, x: tf.Tensor, state: Tensors, values: Tensors, grads: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The gradient of `state`, and the terms from which `gradients` gets the others.

        `grads` holds the gradients of the leading values: of the next state at least, and of
        every value that the scan returned.
        """

    def gradients(self, weights: Tensors, terms: Tensors) -> tuple[Tensors, tf.Tensor]:
        """The gradients of the weights and of x, from the rows of all steps' terms at once.

        Rows past the end of a sequence hold zeros.
        """
