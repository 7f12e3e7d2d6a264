"""The order of steps, the cores, graphs and threads: what the scenarios must leave alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import opdock
import opdock_tpu_embedding as tpu
from opdock import NotReadyError, SchemaError, ops

ONES = np.ones((2, 2), np.float32)


def test_use_before_configure(make_config):
    receive = ops.RecvTPUEmbeddingActivations(config=make_config(), num_outputs=1)
    with pytest.raises(NotReadyError, match=r"^RecvTPUEmbeddingActivations: .*not configured"):
        receive.call()
    with pytest.raises(tf.errors.InvalidArgumentError, match="not configured"):
        tf.function(lambda: receive.call())()


def test_what_would_hang_raises_and_can_be_retried(loaded, table):
    rig = loaded()
    with pytest.raises(NotReadyError, match="nothing is queued for core 0"):
        rig.receive()
    rig.enqueue([1, 2])
    rig.enqueue([1, 3], mode="inference")
    with pytest.raises(NotReadyError, match="no training batch that awaits gradients"):
        rig.send(ONES)
    rig.receive()
    with pytest.raises(NotReadyError, match="core 0 has not run SendTPUEmbeddingGradients"):
        rig.receive()
    rig.send(ONES)
    assert_array_equal(rig.receive()[0], [table[1] - 1, table[3]])
    with pytest.raises(NotReadyError, match="inference batch takes no Send"):
        rig.send(ONES)


def test_a_step_waits_for_every_core(loaded, table):
    rig = loaded(num_tensor_cores=2)
    rig.enqueue([0, 1], device_ordinal=0)
    rig.enqueue([1, 2], device_ordinal=0)
    rig.enqueue([1, 4], device_ordinal=1)
    rig.receive(core=0)
    rig.send(ONES, core=0)
    with pytest.raises(NotReadyError, match="core 1 has not run Send"):
        rig.receive(core=0)
    assert_array_equal(rig.retrieve().parameters, table)
    assert_array_equal(rig.receive(core=1)[0], table[[1, 4]])
    rig.send(10 * ONES, core=1)
    assert_array_equal(rig.receive(core=0)[0], [table[1] - 11, table[2]])


def test_pipelined_lookups_lag_until_a_retrieve_or_an_inference_batch(loaded, table):
    rig = loaded(pipeline_execution_with_tensor_core=True)
    for updates_seen in (0, 0, 1, 2):
        rig.enqueue([0, 1])
        assert_array_equal(rig.receive()[0], table[:2] - updates_seen)
        rig.send(ONES)
    rig.enqueue([0, 1], mode="inference")
    assert_array_equal(rig.receive()[0], table[:2] - 4)


def test_pipelined_cores_stay_within_a_step_of_each_other(loaded):
    rig = loaded(pipeline_execution_with_tensor_core=True, num_tensor_cores=2)
    for core in (0, 1, 0):
        rig.enqueue([0, 1], device_ordinal=core)
        rig.receive(core)
        rig.send(ONES, core=core)
    rig.enqueue([0, 1], device_ordinal=0)
    with pytest.raises(NotReadyError, match="core 1 has not received training step 1"):
        rig.receive(core=0)


def test_a_load_is_not_changed_by_an_earlier_pipelined_step(loaded, table):
    rig = loaded(pipeline_execution_with_tensor_core=True)
    rig.enqueue([0, 1])
    rig.send(*rig.receive())
    rig.load(parameters=-table)
    assert_array_equal(rig.retrieve().parameters, -table)


def test_backward_pass_only_sends_without_receiving(loaded, table):
    rig = loaded(mode="BACKWARD_PASS_ONLY")
    rig.enqueue([3, 3], mode="unspecified")
    with pytest.raises(SchemaError, match="BACKWARD_PASS_ONLY"):
        rig.receive()
    rig.send(ONES)
    assert_array_equal(rig.retrieve().parameters[3], table[3] - 2)


def test_spmd_joins_the_cores_of_a_replica(loaded, table):
    rig = loaded(num_tensor_cores=2, spmd_sharding={"enabled": True, "num_cores_per_replica": 2})
    rig.enqueue([4, 0], device_ordinal=1)
    rig.enqueue([2, 1], device_ordinal=0)
    (activations,) = rig.receive()
    assert_array_equal(activations, table[[2, 1, 4, 0]])
    rig.send(activations)
    assert_array_equal(rig.retrieve().parameters, table * [[0], [0], [0], [1], [0]])


@pytest.mark.parametrize("traced", [False, True])
def test_the_device_picks_the_core(loaded, table, traced):
    rig = loaded(num_tensor_cores=2)
    receive = ops.RecvTPUEmbeddingActivations(config=rig.config, num_outputs=1)

    def look_up():
        with tf.device("/CPU:1"):
            rig.enqueue([3, 1], mode="inference")
        second = receive.target_device_name("/CPU:1")
        return (second.build() if traced else second.call()).outputs[0]

    rig.enqueue([0, 0], device_ordinal=0)
    assert_array_equal(tf.function(look_up)() if traced else look_up(), table[[3, 1]])
    assert_array_equal(rig.receive(core=0)[0], table[[0, 0]])


def test_ordinals_count_within_the_host_of_on_core(make_rig):
    rig = make_rig(num_hosts=2, num_tensor_cores=4)
    with tpu.on_core(2), pytest.raises(SchemaError, match="device_ordinal is 2, expected 0 to 1"):
        rig.enqueue([0, 1], device_ordinal=2)
    with pytest.raises(SchemaError, match="device_ordinal is 4, expected 0 to 3"):
        rig.enqueue([0, 1], device_ordinal=4)
    with pytest.raises(SchemaError, match="core 4, expected 0 to 3"):
        rig.receive(core=4)


def test_whole_steps_in_a_traced_loop(loaded, table):
    rig = loaded()

    @tf.function
    def train(steps):
        total = tf.zeros((2, 2))
        for step in tf.range(steps):
            rig.enqueue(tf.stack([0, 1 + step % 2]))
            (activations,) = rig.receive()
            rig.send(ONES)
            total += activations
        return total

    assert_array_equal(train(tf.constant(20))[0], 20 * table[0] - sum(range(20)))
    assert_array_equal(rig.retrieve().parameters, table - [[20], [10], [10], [0], [0]])


def test_order_holds_across_nested_functions_that_use_variables(loaded, table):
    rig, scale = loaded(), tf.Variable(1.0)
    learn = tf.function(lambda: rig.send(rig.receive()[0] * 0 + scale), autograph=False)

    @tf.function(autograph=False)
    def step():
        # Slow ids give an unordered Recv the time to overtake their Enqueue.
        late = tf.cast(tf.reduce_max(tf.sort(tf.random.uniform([200_000]))) < 0, tf.int32)
        rig.enqueue(tf.stack([0, 1]) + late)
        learn()
        return rig.retrieve().parameters

    for steps in range(1, 4):
        assert_array_equal(step()[:2], table[:2] - steps)


def test_a_v1_graph_after_an_eager_configure(loaded, table):
    config = loaded().config
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        ids = tf.compat.v1.placeholder(tf.int32, [None])
        enqueue = ops.EnqueueTPUEmbeddingIntegerBatch().build(batch=[ids], mode_override="train")
        receive = ops.RecvTPUEmbeddingActivations(config=config, num_outputs=1)
        outputs = receive.add_control_input(enqueue).build().outputs
        send = ops.SendTPUEmbeddingGradients(config=config).build(inputs=outputs, learning_rates=[])
        with pytest.raises(tf.errors.InvalidArgumentError, match="table 't0': id 5"):
            session.run(send.op, {ids: [0, 5]})
        assert_array_equal(session.run([outputs[0], send.op], {ids: [4, 2]})[0], table[[4, 2]])
        assert_array_equal(session.run(outputs[0], {ids: [4, 3]}), [[0, 0], table[3]])


def test_kernels_alone_with_default_attributes(make_config, table):
    def raw(op, **arguments):
        return opdock.default_registry().resolve(op, backend="cpu").fn(**arguments)

    config, shard = make_config().SerializeToString(), {"num_shards": 1, "shard_id": 0}
    sgd = "TPUEmbeddingStochasticGradientDescentParameters"
    raw("ConfigureTPUEmbedding", config=config)
    raw(f"Load{sgd}", parameters=table, table_id=0, table_name="", config="", **shard)
    raw("EnqueueTPUEmbeddingIntegerBatch", batch=[[1, 4]], mode_override="train", device_ordinal=-1)
    outputs = raw("RecvTPUEmbeddingActivations", num_outputs=1, config=config)
    raw("SendTPUEmbeddingGradients", inputs=outputs, learning_rates=[], config=config)
    trained = raw(f"Retrieve{sgd}", table_id=-1, table_name="t0", config=b"", **shard)
    assert_array_equal(trained, table * [[1], [0], [1], [1], [0]])


def test_a_thread_for_each_core(loaded, table):
    cores, steps = 4, 10
    rig, barrier = loaded(num_tensor_cores=cores), threading.Barrier(cores, timeout=60)

    def run(core):
        @tf.function(autograph=False)
        def step():
            rig.enqueue([core, 4], device_ordinal=core)
            (activations,) = rig.receive(core)
            rig.send((core + 1) * ONES, core=core)
            return activations

        seen = []
        for _ in range(steps):
            seen.append(step())
            barrier.wait()
        return seen

    with ThreadPoolExecutor(cores) as pool:
        for core, seen in enumerate(pool.map(run, range(cores))):
            expected = [[table[core] - (core + 1) * n, table[4] - 10 * n] for n in range(steps)]
            assert_array_equal(seen, expected)


def test_configuring_again(loaded, make_config, table):
    rig = loaded()
    ops.ConfigureTPUEmbedding(config=rig.config).call()
    other = make_config(features=[(0, [3])])
    with pytest.raises(SchemaError, match=r"config differs.*reset\(\)"):
        ops.ConfigureTPUEmbedding(config=other).call()
    with pytest.raises(SchemaError, match="config differs"):
        ops.RecvTPUEmbeddingActivations(config=other, num_outputs=1).call()
    assert_array_equal(rig.retrieve().parameters, table)
    tpu.reset()
    ops.ConfigureTPUEmbedding(config=other).call()


def test_a_fresh_engine_hides_the_outer_one_and_can_be_resumed(loaded, make_rig, table):
    outer, inner_engine = loaded(), tpu.fresh_engine()
    with inner_engine:
        inner = make_rig(features=[(0, [3])])
        inner.load(parameters=-table)
    assert_array_equal(outer.retrieve().parameters, table)
    with inner_engine:
        assert_array_equal(inner.retrieve().parameters, -table)
