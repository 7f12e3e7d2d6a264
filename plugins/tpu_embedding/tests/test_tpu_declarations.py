"""The declarations, compared with TensorFlow's own shape inference for the real ops."""

import gc
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import opdock
import opdock_tpu_embedding as tpu
from opdock import SchemaError, ops
from opdock_tpu_embedding import _tf_private, scenarios
from opdock_tpu_embedding.algorithms import ALGORITHMS, ALL_SLOTS

SCENARIOS = {s.name: s for judges in scenarios.by_op().values() for s in judges}


def real_op(op, **arguments):
    """TensorFlow's own node, with no help from the declaration."""
    inferred = getattr(ops, op).schema.inferred
    given = {name: value for name, value in arguments.items() if name not in inferred}
    return opdock.default_registry().resolve(op, backend="tpu").fn(**given)


def shapes(outputs):
    return [tensor.shape.as_list() for tensor in tf.nest.flatten(outputs)]


def test_every_op_has_both_kernels():
    registry = opdock.default_registry()
    declared = {op.schema.name for op in registry.ops(plugin="tpu_embedding")}
    unwrapped = {"LoadAllTPUEmbeddingParameters", "RetrieveAllTPUEmbeddingParameters"}
    assert declared == {name for name in dir(tf.raw_ops) if "TPUEmbedding" in name} | unwrapped
    for name in declared:
        kernels = {(kernel.name, *kernel.backends) for kernel in registry.kernels(name)}
        assert kernels == {("native", "tpu"), ("emulated", "cpu")}
        assert pickle.loads(pickle.dumps(getattr(tpu, name)())) == getattr(ops, name)()


@pytest.mark.parametrize("name", SCENARIOS)
def test_tensorflow_accepts_each_scenario_and_infers_our_shapes(name):
    with tf.Graph().as_default():
        for step in SCENARIOS[name].steps(np.random.default_rng(0)):
            if step.raises:
                continue
            real = real_op(step.op, **step.inputs, **step.attrs)
            if step.expected:
                ours = getattr(ops, step.op)(**step.attrs).call(**step.inputs)
                assert shapes(ours) == shapes(real)
                arrays = tf.nest.flatten([step.expected[field] for field in ours._fields])
                for tensor, array in zip(tf.nest.flatten(real), arrays, strict=True):
                    assert tensor.shape.is_compatible_with(array.shape)


@pytest.mark.parametrize("status", ["UNSPECIFIED", "DISABLED"])
def test_slot_counts_are_tensorflows(make_config, status):
    signature = {"parameters": [{}] * 4, "result": {"tuple_shapes": [{}] * 3}}
    program = {"program": {"host_program_shape": signature}}
    algorithms = [*({name: {}} for name in ALGORITHMS), {"user_defined_program": program}]
    tables = [{"algorithm": a, "gradient_accumulation_status": status} for a in algorithms]
    config = make_config(tables, [(t, [1]) for t in range(len(tables))], num_hosts=3)
    attrs = {"config": config.SerializeToString(), "NumTables": len(tables), "num_shards": 3}
    for shard_id in range(3):
        with tf.Graph().as_default():
            ours = ops.RetrieveAllTPUEmbeddingParameters(**attrs, shard_id=shard_id).call()
            real = real_op("RetrieveAllTPUEmbeddingParameters", **attrs, shard_id=shard_id)
            assert shapes(ours) == shapes(real)


@pytest.mark.parametrize("manual", [False, True])
def test_spmd_shapes_are_tensorflows(make_config, manual):
    spmd = {"enabled": True, "num_cores_per_replica": 2, "use_manual_partitioning": manual}
    config = make_config(features=[(0, [3, 4])], num_tensor_cores=4, spmd_sharding=spmd)
    attrs = {"config": config.SerializeToString(), "num_outputs": 1}
    with tf.Graph().as_default():
        ours = ops.RecvTPUEmbeddingActivations(**attrs).call()
        assert shapes(ours) == shapes(tf.raw_ops.RecvTPUEmbeddingActivations(**attrs))


@pytest.mark.parametrize("kernel", ["native", "emulated"])
def test_insts_name_their_edges(make_config, table, kernel):
    config = make_config([{"algorithm": {"adam": {}}}] * 2, [(0, [1]), (1, [1])])
    attrs = {"config": config, "num_shards": 1, "shard_id": 0}
    with tf.Graph().as_default():
        lists = {
            name: [tf.constant(table if slot < 4 else table[:0]) for _ in range(2)]
            for slot, name in enumerate(ALL_SLOTS)
        }
        load = ops.LoadAllTPUEmbeddingParameters(**attrs).using(kernel).build(**lists)
        retrieve = ops.RetrieveTPUEmbeddingADAMParameters(**attrs, table_id=1).using(kernel).build()
    for name, tensors in lists.items():
        edges = getattr(load, name)
        assert isinstance(edges, tuple)
        assert all(edge.tensor is tensor for edge, tensor in zip(edges, tensors, strict=True))
    named = retrieve.parameters, retrieve.momenta, retrieve.velocities
    assert [tensor.value_index for tensor in named] == [0, 1, 2]
    assert (load.op.type == "LoadAllTPUEmbeddingParameters") == (kernel == "native")


def test_a_built_node_outlives_its_builder():
    with tf.Graph().as_default() as graph:
        answer = ops.IsTPUEmbeddingInitialized().build().is_tpu_embedding_initialized
    gc.collect()
    with tf.compat.v1.Session(graph=graph) as session:
        assert not session.run(answer)


@pytest.mark.parametrize(
    ("attrs", "cause"),
    [
        ({}, "exactly one of table_id and table_name"),
        ({"table_id": 0, "table_name": "t0"}, "exactly one of table_id and table_name"),
        ({"table_id": 0, "shard_id": 1}, "shard_id is 1"),
        ({"table_id": 0, "num_shards": 0}, "num_shards is 0"),
    ],
)
def test_a_bad_address_is_refused_while_tracing(attrs, cause):
    builder = ops.RetrieveTPUEmbeddingFTRLParameters(**{"num_shards": 1, "shard_id": 0, **attrs})
    with tf.Graph().as_default(), pytest.raises(SchemaError, match=cause):
        builder.using("native").build()


def test_activations_pass_their_gradient_to_the_second_input(table):
    stand_in, sliced = tf.Variable([0.0]), tf.Variable(table)
    with tf.GradientTape() as tape:
        marker = ops.TPUEmbeddingActivations(table_id=0, lookup_id=0)
        loss = tf.nn.l2_loss(marker.call(embedding_variable=stand_in, sliced_activations=sliced)[0])
    np.testing.assert_array_equal(tape.gradient(loss, sliced), table)


def test_the_emulator_does_not_pretend_to_compile():
    with pytest.raises(tf.errors.InvalidArgumentError, match="unsupported operations"):
        tf.function(lambda: ops.IsTPUEmbeddingInitialized().call(), jit_compile=True)()


def test_declaring_the_ops_does_not_import_tensorflow():
    code = (
        "import sys, opdock_tpu_embedding as tpu, opdock_tpu_embedding.plugin as plugin;"
        "plugin.opdock_ops(); tpu.reset(); sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_private_names_are_where_we_expect_them():
    module, utils = _tf_private.tpu_embedding_v2, _tf_private.tpu_embedding_v2_utils
    for owner, names in (
        (module, ["tpu_ops", "tpu_strategy", "tpu", "tpu_replication", "_add_key_attr"]),
        (utils, ["tpu_ops"]),
        (utils._Optimizer, ["_set_optimization_parameters"]),
        (_tf_private.eager_context(), ["device_name", "host_address_space"]),
        (
            module.TPUEmbedding,
            [
                "_raise_error_for_incorrect_control_flow_context",
                "_raise_error_for_non_direct_inputs",
                "_raise_error_for_inputs_not_on_cpu",
            ],
        ),
    ):
        for name in names:
            assert hasattr(owner, name), f"TensorFlow {tf.__version__} has moved {name} of {owner}"
    parameters = list(inspect.signature(module.TPUEmbedding.enqueue).parameters)
    assert parameters == ["self", "features", "weights", "training", "name", "device"]
