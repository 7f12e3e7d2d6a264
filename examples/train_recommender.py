"""Trains a small recommender, written for TPUEmbedding, on two emulated cores.

Only the line that makes the strategy differs from the program that runs on a TPU.
"""

import tempfile

import numpy as np
import tensorflow as tf

from opdock_tpu_embedding import EmulatedTPUStrategy

USERS, FILMS, DIMENSION, BATCH, STEPS = 60, 40, 8, 128, 120
embedding_api = tf.tpu.experimental.embedding

strategy = EmulatedTPUStrategy(num_cores=2)

# Made-up ratings: how well a user's taste fits a film, on top of an average of three stars.
rng = np.random.default_rng(0)
ratings = (3 + rng.normal(size=(USERS, 2)) @ rng.normal(size=(2, FILMS)) / 2).astype(np.float32)


def dataset(context):
    users, films = rng.integers(USERS, size=20_000), rng.integers(FILMS, size=20_000)
    examples = {"user": users, "film": films}, ratings[users, films]
    size = context.get_per_replica_batch_size(BATCH)
    return tf.data.Dataset.from_tensor_slices(examples).batch(size, drop_remainder=True).repeat()


def feature(name, rows):
    initializer = tf.constant_initializer(rng.normal(scale=0.1, size=(rows, DIMENSION)))
    return embedding_api.FeatureConfig(
        embedding_api.TableConfig(rows, DIMENSION, initializer, name=name)
    )


features = {"user": feature("users", USERS), "film": feature("films", FILMS)}
with strategy.scope():
    embedding = embedding_api.TPUEmbedding(features, embedding_api.Adagrad(learning_rate=0.2))
    average = tf.Variable(2.5)
    optimizer = tf.keras.optimizers.SGD(learning_rate=0.2 / BATCH)


def predict(vectors):
    return average + tf.reduce_sum(vectors["user"] * vectors["film"], axis=1)


def learn(stars):
    vectors = embedding.dequeue()
    with tf.GradientTape() as tape:
        tape.watch(vectors)
        loss = tf.reduce_sum((predict(vectors) - stars) ** 2)
    vector_gradients, average_gradient = tape.gradient(loss, (vectors, average))
    embedding.apply_gradients(vector_gradients)
    optimizer.apply_gradients([(average_gradient, average)])
    return loss / BATCH


@tf.function
def train_step(batches):
    ids, stars = next(batches)
    embedding.enqueue(ids, training=True)
    return strategy.reduce("sum", strategy.run(learn, args=(stars,)), axis=None)


on_host = tf.distribute.InputOptions(experimental_fetch_to_device=False)
batches = iter(strategy.distribute_datasets_from_function(dataset, on_host))
for step in range(STEPS):
    loss = train_step(batches)
    if step % 20 == 0:
        print(f"step {step:3}: mean squared error {loss:.3f}")

# Serving needs no TPU, emulated or real.
serving = embedding_api.TPUEmbeddingForServing(features, optimizer=None)
with tempfile.TemporaryDirectory() as folder:
    path = tf.train.Checkpoint(embedding=embedding).save(f"{folder}/model")
    serving.build()
    tf.train.Checkpoint(embedding=serving).restore(path).expect_partial()

users, films = np.indices(ratings.shape).reshape(2, -1)
served = predict(serving({"user": tf.constant(users), "film": tf.constant(films)}))
error = np.mean((served - ratings.ravel()) ** 2)
print(f"served: mean squared error {error:.3f}, against {ratings.var():.3f} for the average alone")
assert error < ratings.var() / 10
