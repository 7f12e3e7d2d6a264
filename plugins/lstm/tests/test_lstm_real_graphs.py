"""Frozen TensorFlow 1 graphs from dl4j's test resources, with the outputs recorded for them."""

import numpy as np
import pytest
import tensorflow as tf

from opdock import ops

BLOCK_OPS = ("LSTMBlockCell", "BlockLSTM", "GRUBlockCell")


def recorded(folder):
    """The tensors stored beside a graph, by name."""
    for path in folder.glob("*.prediction*.csv"):
        name, *index = path.name.split(".prediction")[0].replace("____", "/").split(".")
        shape = np.loadtxt(path.with_suffix(".shape"), int, ndmin=1)
        tensor = f"{name.removeprefix('import/')}:{index[0] if index else 0}"
        yield tensor, np.loadtxt(path).reshape(shape)


def hand_over(node, kernel, calls):
    """Make the node call the builder, which works even inside a v1 while loop."""
    schema = getattr(ops, node.op).schema
    attrs = {
        name: getattr(value, value.WhichOneof("value"))
        for name, value in node.attr.items()
        if name in schema.attributes and name != "T"
    }
    builder = getattr(ops, node.op)(**attrs).using(kernel)

    def run(*tensors):
        calls.append(schema.name)
        return list(builder.call(**dict(zip(schema.input_args, tensors, strict=True))))

    inputs = [tf.zeros([], "int64" if n == "seq_len_max" else "float32") for n in schema.input_args]
    template = tf.py_function(run, inputs, [tf.float32] * len(schema.output_args))[0].op.node_def
    node.op = template.op
    node.attr.clear()
    for name, value in template.attr.items():
        node.attr[name].CopyFrom(value)


@pytest.mark.parametrize("kernel", ["native", "portable"])
def test_both_kernels_give_the_recorded_outputs(models, kernel):
    paths = sorted((models / "dl4j_block_rnn").glob("*/*/frozen_model.pb"))
    assert len(paths) == 19
    for path in paths:
        graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
        wanted, calls = dict(recorded(path.parent)), []
        with tf.Graph().as_default() as graph:
            with tf.name_scope("templates"):
                for node in graph_def.node:
                    if node.op in BLOCK_OPS:
                        hand_over(node, kernel, calls)
            tf.import_graph_def(graph_def, name="")
        with tf.compat.v1.Session(graph=graph) as session:
            got = session.run(list(wanted))
        assert calls and wanted
        for (name, expected), value in zip(wanted.items(), got, strict=True):
            np.testing.assert_allclose(value, expected, atol=1e-6, err_msg=f"{name} of {path}")
