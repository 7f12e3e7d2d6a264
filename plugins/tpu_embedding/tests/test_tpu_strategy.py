"""Code written for TPUEmbedding under a TPUStrategy, run as it is."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import opdock_tpu_embedding as tpu
from opdock import NotReadyError, PlacementError, SchemaError

api = tf.tpu.experimental.embedding
START = np.linspace(-1, 2, 18, dtype=np.float32).reshape(6, 3)
# One batch for each core.
DENSE = np.array([[0, 1], [1, 4]])
RAGGED = [[[2, 0], [3]], [[], [0, 0, 2]]]


@pytest.fixture(scope="module")
def strategy():
    return tpu.EmulatedTPUStrategy(num_cores=2)


def features():
    table = api.TableConfig(6, 3, tf.constant_initializer(START), combiner="mean", name="items")
    return {name: api.FeatureConfig(table, name=name) for name in ("dense", "ragged", "sparse")}


def batch_of(core):
    ragged = tf.ragged.constant(RAGGED[core], tf.int64)
    sparse = tf.sparse.from_dense(tf.constant(DENSE[::-1] * [1, core]))
    return {"dense": tf.constant(DENSE[core]), "ragged": ragged, "sparse": sparse}


def distributed(strategy):
    return strategy.experimental_distribute_values_from_function(
        lambda context: batch_of(context.replica_id_in_sync_group)
    )


def built(strategy, optimizer, **options):
    with strategy.scope():
        embedding = api.TPUEmbedding(features(), optimizer, **options)
    embedding.build(per_replica_batch_size=2)
    return embedding


def served(checkpoint, optimizer=None):
    embedding = api.TPUEmbeddingForServing(features(), optimizer)
    embedding.build()
    tf.train.Checkpoint(embedding=embedding).read(checkpoint).expect_partial()
    return embedding


def saved_table(embedding, folder):
    path = tf.train.Checkpoint(embedding=embedding).write(str(folder / "checkpoint"))
    return next(iter(served(path).embedding_tables.values()))


def loss_of(activations):
    return tf.add_n([tf.nn.l2_loss(activation - 1) for activation in activations.values()])


def learn(embedding, name=None):
    activations = embedding.dequeue(name=name)
    with tf.GradientTape() as tape:
        tape.watch(activations)
        loss = loss_of(activations)
    embedding.apply_gradients(tape.gradient(loss, activations), name=name)
    return loss


def trained_on_a_cpu(optimizer, steps):
    """Each core's loss in each step, and the table afterwards."""
    serving = api.TPUEmbeddingForServing(features(), None)
    (table,), losses = serving.embedding_tables.values(), []
    for _ in range(steps):
        with tf.GradientTape() as tape:
            losses.append([loss_of(serving(batch_of(core))) for core in range(2)])
        optimizer.apply_gradients([(tape.gradient(losses[-1], table), table)])
    return losses, table


@pytest.mark.parametrize("traced", [True, False], ids=["traced", "eager"])
@pytest.mark.parametrize("enqueue", ["outside", "inside", "by device"])
def test_training_matches_a_cpu_optimizer(strategy, tmp_path, enqueue, traced):
    with strategy.scope():
        embedding = api.TPUEmbedding(features(), api.Adagrad(0.5))

    def on_core(batch):
        if enqueue == "inside":
            embedding.enqueue(batch, name="step")
        return learn(embedding, name="step")

    def step(batches):
        if enqueue == "outside":
            embedding.enqueue(batches, name="step")
        if enqueue == "by device":
            for core, device in enumerate(strategy.extended.worker_devices):
                embedding.enqueue(strategy.experimental_local_results(batches)[core], device=device)
        return strategy.experimental_local_results(strategy.run(on_core, (batches,)))

    step = tf.function(step) if traced else step
    losses = [step(distributed(strategy)) for _ in range(3)]
    expected_losses, table = trained_on_a_cpu(tf.compat.v1.train.AdagradOptimizer(0.5), 3)
    assert_allclose(losses, expected_losses, rtol=1e-5)
    assert_allclose(saved_table(embedding, tmp_path), table, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "AdagradMomentum", "Adam", "FTRL"])
def test_a_restored_checkpoint_resumes_with_its_slots(strategy, tmp_path, optimizer):
    def trainer():
        embedding = built(strategy, getattr(api, optimizer)(0.25))

        def step():
            embedding.enqueue(distributed(strategy))
            return strategy.experimental_local_results(strategy.run(lambda: learn(embedding)))

        return tf.train.Checkpoint(embedding=embedding), step

    checkpoint, step = trainer()
    first = step()
    path = checkpoint.save(str(tmp_path / "checkpoint"))
    later = [step(), step()]
    tpu.reset()
    checkpoint, step = trainer()
    checkpoint.restore(path).assert_consumed()
    assert_allclose([step(), step()], later, rtol=1e-6)
    assert not np.allclose(first, later[0])


def test_a_callable_rate_and_a_nested_function(strategy, tmp_path):
    with strategy.scope():
        rate = tf.Variable(0.0)
    embedding = built(strategy, api.SGD(lambda: rate))
    nested = tf.function(lambda: learn(embedding))

    @tf.function
    def step(batches):
        embedding.enqueue(batches)
        strategy.run(lambda: nested())

    step(distributed(strategy))
    rate.assign(0.125)
    step(distributed(strategy))
    _, table = trained_on_a_cpu(tf.compat.v1.train.GradientDescentOptimizer(0.125), 1)
    assert_allclose(saved_table(embedding, tmp_path), table, rtol=1e-5, atol=1e-6)


def test_a_named_batch_without_gradients_is_for_inference(strategy):
    embedding = built(strategy, api.SGD(0.1))

    def look_up(batch):
        embedding.enqueue(batch, name="layer")
        return embedding.dequeue(name="layer")["dense"]

    evaluate = tf.function(lambda batches: strategy.run(look_up, (batches,)))
    for _ in range(2):
        looked_up = strategy.experimental_local_results(evaluate(distributed(strategy)))
        assert_allclose(looked_up, START[DENSE])


def test_forgetting_to_enqueue_raises(strategy):
    embedding = built(strategy, api.SGD(0.1))
    with pytest.raises(NotReadyError, match="nothing is queued"):
        strategy.run(embedding.dequeue)


def test_it_says_when_it_is_too_late_for_more_devices():
    tf.constant(0) + 1
    with pytest.raises(PlacementError, match=r"needs 3 logical CPU devices.*too late.*with 2"):
        tpu.EmulatedTPUStrategy(num_cores=3)
    with pytest.raises(SchemaError, match="num_cores is 0"):
        tpu.EmulatedTPUStrategy(num_cores=0)


@pytest.mark.parametrize("name", ["TPUEmbeddingV0", "TPUEmbeddingV2"])
def test_the_classes_for_other_hardware_say_that_they_are_not_emulated(strategy, name):
    with strategy.scope(), pytest.raises(PlacementError, match=f"{name} cannot run.*SparseCore"):
        getattr(api, name)(features(), api.SGD(0.1))


RECOMMENDER = """
import tensorflow as tf
import opdock_tpu_embedding as tpu

strategy = tpu.EmulatedTPUStrategy(3)
import tensorflow_recommenders as tfrs

api = tf.tpu.experimental.embedding
table = api.TableConfig(6, 2, tf.constant_initializer(1.0), name="items")

class Model(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.lookup = tfrs.layers.embedding.TPUEmbedding(api.FeatureConfig(table), api.SGD(0.25))

    def compute_loss(self, ids, training=False):
        return tf.reduce_sum(self.lookup(ids))

with strategy.scope():
    model = Model()
    model.compile(tf.keras.optimizers.legacy.SGD(0.01))
ids = tf.data.Dataset.from_tensor_slices([0, 1, 1] * 2).batch(3, drop_remainder=True)
model.fit(ids, verbose=0)
model.evaluate(ids, verbose=0)
trained = tpu.shard_variables("items")["parameters"]
print(strategy.num_replicas_in_sync, *trained[:3, 0].numpy())
"""


def test_it_sets_up_its_own_devices_and_trains_the_layer_of_tensorflow_recommenders():
    if not importlib.util.find_spec("tensorflow_recommenders"):
        pytest.skip("tensorflow-recommenders is not installed")
    environment = {**os.environ, "TF_USE_LEGACY_KERAS": "1"}
    output = subprocess.check_output([sys.executable, "-c", RECOMMENDER], env=environment)
    # The table's own optimizer has run twice, and the dense one has not touched it.
    assert list(map(float, output.split())) == [3, 0.5, 0, 1]
