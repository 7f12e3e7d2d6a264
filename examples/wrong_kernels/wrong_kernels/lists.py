"""Wrong kernels of tensor lists, which only a sequence of calls can show."""

from typing import Any

import tensorflow as tf

from wrong_kernels.faults import WrongKernels, differs

wrong = WrongKernels()

IN_A_STEP = r"in step \d+ \(TensorList\w+\) of \w+, "


@wrong("TensorListSetItem", "values.calls", rf"{IN_A_STEP}(tensor|the call was accepted)")
def sets_the_first_item(index: tf.Tensor, **arguments: Any) -> tf.Tensor:
    """Its own output is a handle, so the fault shows when a later step reads the list."""
    return tf.raw_ops.TensorListSetItem(index=0 * index, **arguments)


@wrong("TensorListPopBack", "values.calls", rf"{IN_A_STEP}tensor ")
def pops_and_keeps(input_handle: tf.Tensor, **arguments: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Gives the right item, and the list as it was."""
    return input_handle, tf.raw_ops.TensorListPopBack(input_handle=input_handle, **arguments).tensor


@wrong("TensorListGetItem", "modes.loop", differs("item", IN_A_STEP))
def folds_its_index(index: tf.Tensor, **arguments: Any) -> tf.Tensor:
    """Takes an index that only the running loop knows for 0."""
    known = tf.get_static_value(index)
    return tf.raw_ops.TensorListGetItem(index=0 if known is None else known, **arguments)


@wrong("TensorListPushBack", "gradients.of_calls", differs("the gradient of tensor", IN_A_STEP))
def pushes_a_constant(input_handle: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Passes no gradient on to the item."""
    return tf.raw_ops.TensorListPushBack(input_handle=input_handle, tensor=tf.stop_gradient(tensor))


@wrong("TensorListStack", "gradients.of_loop", differs("the gradient of tensor", IN_A_STEP))
def reverses_its_gradient(**arguments: Any) -> tf.Tensor:
    """Hands each item the gradient of the one at the other end."""

    def reversing(stacked: tf.Tensor) -> Any:
        return tf.identity(stacked), lambda upstream: upstream[::-1]

    return tf.custom_gradient(reversing)(tf.raw_ops.TensorListStack(**arguments))
