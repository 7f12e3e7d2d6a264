"""The stack of layers, in time-major order, with its weights cut from the packed buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from opdock.recurrent import Cell, Tensors, scan
from opdock_cudnn.geometry import Geometry
from opdock_cudnn.kernels import cells
from opdock_cudnn.kernels.dropout import Dropout
from opdock_cudnn.kernels.params import cut


@dataclass(frozen=True)
class Network:
    geometry: Geometry
    lengths: Tensor | None
    dropout: Dropout
    training: bool

    def __call__(self, x: Tensor, state: Tensors, params: Tensor) -> tuple[Tensor, Tensors]:
        """The last layer's output and the final state, each part of it [passes, batch, width]."""
        geometry, layers = self.geometry, self.geometry.layers
        first_matrices, upper_matrices, biases = cut(
            params,
            [
                (geometry.layer_matrix_size(first=True),),
                (layers - 1, geometry.layer_matrix_size(first=False)),
                (layers, geometry.layer_bias_size),
            ],
        )
        by_layer = [
            tf.reshape(part, [layers, geometry.directions, *sizes(part)[1:]]) for part in state
        ]
        run = self._unrolled if isinstance(layers, int) else self._looped
        output, final = run(x, first_matrices, upper_matrices, [biases, *by_layer])
        return output, tuple(tf.reshape(f, tf.shape(s)) for f, s in zip(final, state, strict=True))

    def _unrolled(
        self, x: Tensor, first_matrices: Tensor, upper_matrices: Tensor, rest: list[Tensor]
    ) -> tuple[Tensor, Tensors]:
        count = self.geometry.layers
        matrices = [first_matrices, *(tf.unstack(upper_matrices, count - 1) if count > 1 else [])]
        finals = []
        for layer, own in enumerate(
            zip(matrices, *(tf.unstack(r, count) for r in rest), strict=True)
        ):
            x = self.dropout(x, layer) if layer else x
            x, final = self._layer(x, *own, first=layer == 0)
            finals.append(final)
        return x, tuple(map(tf.stack, zip(*finals, strict=True)))

    def _looped(
        self, x: Tensor, first_matrices: Tensor, upper_matrices: Tensor, rest: list[Tensor]
    ) -> tuple[Tensor, Tensors]:
        """For a graph that does not know how many layers it has."""
        count = self.geometry.layers
        x, final = self._layer(x, first_matrices, *(part[0] for part in rest), first=True)

        def body(layer: Tensor, x: Tensor, finals: Tensors) -> tuple[Tensor, Tensor, Tensors]:
            own = (upper_matrices[layer - 1], *(part[layer] for part in rest))
            output, final = self._layer(self.dropout(x, layer), *own, first=False)
            written = tuple(a.write(layer, part) for a, part in zip(finals, final, strict=True))
            return layer + 1, tf.ensure_shape(output, x.shape), written

        finals = tuple(tf.TensorArray(x.dtype, count).write(0, part) for part in final)
        _, x, finals = tf.while_loop(
            lambda layer, *_: layer < count, body, (1, x, finals), maximum_iterations=count
        )
        return x, tuple(array.stack() for array in finals)

    def _layer(
        self, x: Tensor, matrices: Tensor, biases: Tensor, *state: Tensor, first: bool
    ) -> tuple[Tensor, Tensors]:
        geometry, count = self.geometry, self.geometry.directions
        all_matrices = cut(matrices, geometry.stacked_shapes(first=first) * count)
        all_biases = tf.split(biases, 2 * count)
        initial = list(zip(*(tf.unstack(part, count) for part in state), strict=True))
        skips_input = first and _is(geometry.skips, 1)
        outputs, finals = [], []
        for index in range(count):
            w, r, projection = all_matrices[3 * index : 3 * index + 3]
            if first and not skips_input:
                w = self._or_identity(w, axis=1)
            weights = (w, r, *all_biases[2 * index : 2 * index + 2])
            if not _is(geometry.projects, 0):
                weights += (self._or_identity(projection, axis=0),)
            (output,), final = scan(
                self._cell(skips_input),
                weights,
                x,
                initial[index],
                lengths=self.lengths,
                reverse=index == 1,
                training=self.training,
            )
            outputs.append(output)
            finals.append(final)
        return tf.concat(outputs, axis=2), tuple(map(tf.stack, zip(*finals, strict=True)))

    def _or_identity(self, matrix: Tensor, axis: int) -> Tensor:
        """A matrix that the buffer leaves out is empty along `axis`, and acts as the identity.

        Written so, no graph has to branch on sizes that it learns only at run time.
        """
        geometry = self.geometry
        absent = geometry.skips if axis else 1 - geometry.projects
        if _is(absent, 0):
            return matrix
        identity = tf.eye(geometry.units * absent, geometry.units, dtype=matrix.dtype)
        if axis:
            identity = tf.tile(tf.transpose(identity), [geometry.gates, 1])
        return tf.concat([matrix, identity], axis)

    def _cell(self, skips_input: bool) -> Cell:
        mode = self.geometry.rnn_mode
        if mode == "lstm":
            return cells.Lstm(not _is(self.geometry.projects, 0), skips_input=skips_input)
        if mode == "gru":
            return cells.Gru(skips_input=skips_input)
        return cells.Plain(relu=mode == "rnn_relu", skips_input=skips_input)


def sizes(tensor: Tensor) -> Sequence[Any]:
    """The sizes of a tensor of rank 3: numbers where they are known, else tensors."""
    known = tensor.shape.with_rank(3).as_list()
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(known)]


def _is(size: Any, value: int) -> bool:
    """Whether the size is known to have that value."""
    return isinstance(size, int) and size == value
