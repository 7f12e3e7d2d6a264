import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock import ops

KERNELS = ["native", "portable"]


def cell_inputs():
    shapes = {"x": (2, 5), "cs_prev": (2, 3), "h_prev": (2, 3), "w": (8, 12), "b": (12,)}
    rng = np.random.default_rng(0)
    inputs = {
        name: tf.constant(rng.normal(size=shape), tf.float32) for name, shape in shapes.items()
    }
    return {**inputs, **dict.fromkeys(["wci", "wcf", "wco"], tf.ones([3]))}


@pytest.mark.parametrize("kernel", KERNELS)
def test_an_inst_names_every_edge_of_one_node(kernel):
    with tf.Graph().as_default(), tf.name_scope("outer"):
        inputs = cell_inputs()
        inst = ops.LSTMBlockCell().using(kernel).named("cell").build(**inputs)
    assert isinstance(inst, opdock.Inst)
    assert inst.op.name == "outer/cell"
    assert (inst.op.type == "LSTMBlockCell") == (kernel == "native")
    for index, name in enumerate(inst.schema.input_args):
        assert getattr(inst, name) == opdock.Input(inst.op, index)
        assert getattr(inst, name).tensor is inputs[name]
    for index, name in enumerate(inst.schema.output_args):
        assert getattr(inst, name) is inst.op.outputs[index]
        assert getattr(inst, name).shape == (2, 3)


@pytest.mark.parametrize("kernel", KERNELS)
def test_wrap_finds_the_edges_after_an_export(kernel):
    with tf.Graph().as_default() as graph:
        ops.LSTMBlockCell().using(kernel).named("cell").build(**cell_inputs())
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph.as_graph_def(), name="")
    inst = opdock.wrap(imported.get_operation_by_name("cell"))
    assert (inst.schema.name, inst.h.name, inst.b.index) == ("LSTMBlockCell", "cell:6", 7)


def test_gradients_flow_through_a_call_node_and_leave_its_edges_alone():
    inputs = cell_inputs()
    with tf.GradientTape() as tape:
        tape.watch(inputs["x"])
        h = ops.LSTMBlockCell().call(**inputs).h
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inst = ops.LSTMBlockCell().build(**cell_inputs())
        (gradient,) = session.run(tf.gradients(inst.h, [inst.x.tensor]))
        assert opdock.wrap(inst.op).h is inst.h
    np.testing.assert_allclose(gradient, tape.gradient(h, inputs["x"]), atol=1e-6)


def test_lists_are_tuples_of_edges():
    with tf.Graph().as_default():
        parts = ops.Split().num_split(3).build(split_dim=0, value=tf.range(6))
        total = ops.AddN().build(inputs=parts.output)
    assert parts.output == tuple(parts.op.outputs)
    assert [edge.index for edge in total.inputs] == [0, 1, 2]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_control_input_orders_a_node_with_no_outputs(kernel):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        var = tf.Variable([1.0])
        step = ops.ResourceApplyGradientDescent().using(kernel).add_control_input(var.initializer)
        inst = step.build(var=var, alpha=0.25, delta=[2.0])
        session.run(inst.op)
        assert inst.var.tensor is var.handle
        assert session.run(var).tolist() == [0.5]


def test_a_native_call_with_known_shapes_adds_only_its_node():
    with tf.Graph().as_default() as graph:
        inputs = cell_inputs()
        before = len(graph.get_operations())
        ops.LSTMBlockCell().using("native").call(**inputs)
    assert [op.type for op in graph.get_operations()[before:]] == ["LSTMBlockCell"]


def test_misuse_is_explained():
    with pytest.raises(opdock.OpdockError, match="to run the op now, use call"):
        ops.LSTMBlockCell().build(**cell_inputs())
    with pytest.raises(opdock.SchemaError, match=r"expected a tf\.Operation"):
        opdock.wrap(tf.constant(1))
    with pytest.raises(opdock.SchemaError, match="control input"):
        ops.NoOp().add_control_input("init")
    with pytest.raises(opdock.SchemaError, match="node name"):
        ops.NoOp().named("two words")
