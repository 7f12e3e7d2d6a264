"""A starred name may come anywhere in a shape: `*batch, n`."""

import pickle
from typing import Annotated

import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import Call, Op, SchemaError, Shape, Tensor, Tensors


class Project(Op):
    class Inputs(Tensors):
        x: Annotated[Tensor, Shape("*batch, n")]
        w: Annotated[Tensor, Shape("n, m")]
        offsets: Annotated[Tensor, Shape("2, *batch, m")]

    class Outputs(Tensors):
        y: Annotated[Tensor, Shape("*batch, m")]

    call = Call(Inputs, Outputs)


class Crop(Op):
    class Inputs(Tensors):
        x: Annotated[Tensor, Shape("n")]
        kept: Annotated[Tensor, Shape("n - dropped")]

    class Outputs(Tensors):
        y: Annotated[Tensor, Shape("dropped")]

    call = Call(Inputs, Outputs)


class Plugin:
    @opdock.hookimpl
    def opdock_ops(self):
        return [opdock.OpSpec(Project)]

    @opdock.hookimpl
    def opdock_kernels(self):
        def kernel(x, w, offsets):
            return tf.reduce_sum(x[..., None] * w, -2) + offsets[0]

        return [opdock.Kernel(Project, kernel, name="plain")]


BUILDER = opdock.Registry([Plugin()]).op("Project")()


def project(x, w, offsets):
    return BUILDER.call(x=x, w=w, offsets=offsets).y


def traced_with(*shapes):
    return tf.function(project, [tf.TensorSpec(shape) for shape in shapes], autograph=False)


MODES = {
    "eager": project,
    "no rank known": traced_with(None, None, None),
    "only w known": traced_with(None, [3, 4], None),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch", [(), (5,), (0,), (5, 1, 6)])
def test_any_number_of_leading_axes_is_accepted(mode, batch):
    y = MODES[mode](tf.ones([*batch, 3]), tf.ones([3, 4]), tf.ones([2, *batch, 4]))
    np.testing.assert_array_equal(y, np.full([*batch, 4], 4, np.float32), strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("x", "offsets", "blamed"),
    [
        ((), (2, 4), "x|w"),
        ((5, 2), (2, 5, 4), "x|w"),
        ((5, 3), (2, 1, 4), "offsets"),
        ((5, 3), (2, 5, 1), "offsets"),
        ((5, 3), (1, 5, 4), "offsets"),
        ((5, 3), (2, 4), "offsets"),
        ((5, 3), (2, 5, 5, 4), "offsets"),
        ((3,), (4,), "offsets"),
    ],
)
def test_a_mismatch_before_inside_or_after_the_star_is_refused(mode, x, offsets, blamed):
    errors = SchemaError, tf.errors.InvalidArgumentError
    with pytest.raises(errors, match=f"Project: ({blamed}) has shape"):
        MODES[mode](tf.ones(x), tf.ones([3, 4]), tf.ones(offsets))


def test_the_output_has_the_sizes_that_any_input_knows():
    function = traced_with([None, 6, None], None, [2, 5, None, 4]).get_concrete_function()
    assert function.structured_outputs.shape == [5, 6, 4]


def test_a_size_is_found_from_an_expression_that_falls_with_it():
    call = opdock.Invocation.of_arrays(Crop.schema, {}, {"x": np.ones(7), "kept": np.ones(5)})
    assert call.sizes["dropped"] == 2


def test_a_signature_pickled_before_stars_could_lead_keeps_its_meaning():
    signature = pickle.loads(pickle.dumps(Shape("rows, *row").signature))
    del signature.__dict__["after_rest"]
    assert [dim.text for dim in signature.expand({"row": 1})] == ["rows", "row_0"]
