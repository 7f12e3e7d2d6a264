"""What becomes of tables and variables when a model is loaded as one frozen graph."""

import pytest
import tensorflow as tf

from opdock import ModelError, Registry
from opdock.extend import Program
from opdock.extend.models import as_function, load_model

v1 = tf.compat.v1


def frozen(graph, folder):
    path = folder / "model.meta"
    meta = v1.train.export_meta_graph(graph=graph, graph_def=graph.as_graph_def())
    path.write_bytes(meta.SerializeToString())
    return load_model(path, Registry([]), None, {}).graph


def test_tables_that_differ_only_in_their_values_stay_apart(tmp_path):
    for value in (1.0, 2.0):
        with tf.Graph().as_default() as graph:
            table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.float32)
            tf.raw_ops.LookupTableImportV2(table_handle=table, keys=["key"], values=[value])
            keys = v1.placeholder(tf.string, [1])
            tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=0.0)
        model = frozen(graph, tmp_path)
        program = Program(model.graph_def, model.inputs, model.outputs, "/CPU:0")
        (found,) = tf.function(as_function(program), autograph=False)(tf.constant(["key"]))
        assert found.numpy().tolist() == [value]


@pytest.mark.parametrize(
    ("scatter", "indices"),
    [(v1.scatter_add, [0]), (v1.scatter_sub, [0]), (v1.scatter_nd_update, [[0]])],
)
def test_every_change_to_a_reference_variable_is_refused(tmp_path, scatter, indices):
    with tf.Graph().as_default() as graph:
        variable = v1.Variable([1.0, 2.0], use_resource=False)
        tf.identity(scatter(variable, indices, v1.placeholder(tf.float32, [1])))
    with pytest.raises(ModelError, match="changes a table or a variable of TensorFlow 1"):
        frozen(graph, tmp_path)
