"""Small calls of raw ops, and their right answers in numpy."""

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.tpu import tpu_embedding_configuration_pb2

raw = tf.raw_ops

STEPS, BATCH, FEATURES, UNITS = 3, 2, 4, 5
_rng = np.random.default_rng(0)
X = _rng.normal(size=(STEPS, BATCH, FEATURES)).astype("f")
W, R = (_rng.normal(size=(UNITS, n)).astype("f") / 2 for n in (FEATURES, UNITS))
B = _rng.normal(size=(2, UNITS)).astype("f")
PARAMS = np.concatenate([W.ravel(), R.ravel(), B.ravel()])


def rnn(x=X, params=PARAMS, dtype=tf.float32):
    x, params = tf.cast(x, dtype), tf.cast(params, dtype)
    batch = tf.shape(x)[1]
    h = tf.zeros([1, batch, UNITS], dtype)
    return raw.CudnnRNNV3(
        input=x,
        input_h=h,
        input_c=h,
        params=params,
        sequence_lengths=tf.fill([batch], tf.shape(x)[0]),
        rnn_mode="rnn_tanh",
    ).output


def expected_rnn(x=X):
    states = [np.zeros((x.shape[1], UNITS))]
    for step in x:
        states.append(np.tanh(step @ W.T + states[-1] @ R.T + B.sum(0)))
    return np.stack(states[1:])


def close(actual, expected, tolerance=1e-5):
    actual = np.asarray(actual, np.float64)
    assert actual.shape == np.shape(expected), (actual.shape, np.shape(expected))
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def in_session(build, **config):
    with tf.Graph().as_default():
        fetches = build()
        with tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(**config)) as session:
            return session.run(fetches)


def in_function(build):
    return tf.function(build, autograph=False)()


MODES = (lambda build: build(), in_function, in_session)


def custom(x):
    """An op with no CPU kernel, for which the tests bring their own."""
    return raw.CrossReplicaSum(input=x, group_assignment=[[0]])


TABLE = np.arange(10, dtype="f").reshape(5, 2)
CONFIG = text_format.Parse(
    """
    table_descriptor {
      name: "table" vocabulary_size: 5 dimension: 2
      optimization_parameters { learning_rate { constant: 0.5 } stochastic_gradient_descent {} }
    }
    feature_descriptor { name: "ids" table_id: 0 input_shape: 2 }
    mode: TRAINING num_hosts: 1 num_tensor_cores: 1
    """,
    tpu_embedding_configuration_pb2.TPUEmbeddingConfiguration(),
).SerializeToString()
SHARD = {"table_id": 0, "num_shards": 1, "shard_id": 0}


def load_table():
    raw.ConfigureTPUEmbedding(config=CONFIG)
    raw.LoadTPUEmbeddingStochasticGradientDescentParameters(parameters=TABLE, **SHARD)


def enqueue(ids, mode="inference"):
    return raw.EnqueueTPUEmbeddingIntegerBatch(batch=[ids], mode_override=mode)


def receive():
    return raw.RecvTPUEmbeddingActivations(num_outputs=1, config=CONFIG)[0]
