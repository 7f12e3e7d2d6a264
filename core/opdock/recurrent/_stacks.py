"""How the plain loop reads a step of its input, and collects the results of its steps."""

import tensorflow as tf

from opdock.recurrent._tensors import size


class Stacks:
    """Tensor lists. Unlike `tf.TensorArray`, these take a shape that a converter works out later.

    The input is a list too, as the gradient of `x[time]` would be as large as `x` at every step.
    """

    def __init__(self, x: tf.Tensor) -> None:
        self._x = x
        self._inputs = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=self._input_shape)

    @property
    def _input_shape(self) -> tf.Tensor:
        return tf.constant([-1 if each is None else each for each in self._x.shape[1:]])

    def read_input(self, time: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListGetItem(
            input_handle=self._inputs,
            index=time,
            element_shape=self._input_shape,
            element_dtype=self._x.dtype,
        )

    def reserve(self, shape: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListReserve(
            element_shape=shape, num_elements=size(self._x, 0), element_dtype=self._x.dtype
        )

    def write(self, handle: tf.Tensor, time: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListSetItem(input_handle=handle, index=time, item=result)

    def stack(self, handle: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        steps = self._x.shape[0]
        return tf.raw_ops.TensorListStack(
            input_handle=handle,
            element_shape=shape,
            element_dtype=self._x.dtype,
            num_elements=-1 if steps is None else steps,
        )


class V1Stacks:
    """Plain tensors, for TensorFlow 1's loops.

    Those cannot differentiate a tensor list, nor a `tf.TensorArray` once TensorFlow 2 imports them.
    """

    def __init__(self, x: tf.Tensor) -> None:
        self._x = x

    def read_input(self, time: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._x, time)

    def reserve(self, shape: tf.Tensor) -> tf.Tensor:
        return tf.zeros(tf.concat([[size(self._x, 0)], shape], 0), self._x.dtype)

    def write(self, handle: tf.Tensor, time: tf.Tensor, result: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(handle, tf.reshape(time, [1, 1]), result[None])

    def stack(self, handle: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        return handle
