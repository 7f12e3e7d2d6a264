"""A fresh engine for each test, and a short way to drive it through the builders."""

import numpy as np
import pytest
from google.protobuf import json_format

import opdock_tpu_embedding as tpu
from opdock import ops


@pytest.fixture(autouse=True)
def own_engine():
    with tpu.fresh_engine():
        yield


def _config(tables=({},), features=((0, [2]),), **fields):
    """A table's dict holds its `rows`, its `dimension` and its OptimizationParameters."""
    from opdock_tpu_embedding._tf_private import TPUEmbeddingConfiguration

    descriptors = []
    for index, table in enumerate(tables):
        settings = {"learning_rate": {"constant": 1}, **table}
        algorithm = settings.pop("algorithm", {"stochastic_gradient_descent": {}})
        descriptors.append(
            {
                "name": settings.pop("name", f"t{index}"),
                "vocabulary_size": settings.pop("rows", 5),
                "dimension": settings.pop("dimension", 2),
                "num_features": settings.pop("num_features", 0),
                "optimization_parameters": {**algorithm, **settings},
            }
        )
    whole = {
        "table_descriptor": descriptors,
        "feature_descriptor": [
            {"name": f"f{index}", "table_id": table, "input_shape": shape}
            for index, (table, shape) in enumerate(features)
        ],
        "mode": "TRAINING",
        "num_hosts": 1,
        "num_tensor_cores": 1,
        **fields,
    }
    return json_format.ParseDict(whole, TPUEmbeddingConfiguration())


class Rig:
    """A configured engine. Ids are dense if flat, and ragged if they are lists of lists."""

    def __init__(self, *args, **fields):
        self.config = _config(*args, **fields)
        ops.ConfigureTPUEmbedding(config=self.config).call()

    def load(self, title="StochasticGradientDescent", table=0, shard=0, **slots):
        load = getattr(ops, f"LoadTPUEmbedding{title}Parameters")
        load(table_id=table, num_shards=self.config.num_hosts, shard_id=shard).call(
            **{name: np.asarray(value, np.float32) for name, value in slots.items()}
        )

    def retrieve(self, title="StochasticGradientDescent", table=0, shard=0):
        retrieve = getattr(ops, f"RetrieveTPUEmbedding{title}Parameters")
        return retrieve(table_id=table, num_shards=self.config.num_hosts, shard_id=shard).call()

    def enqueue(self, *features, mode="train", weights=None, **attrs):
        is_ragged = [isinstance(rows, list) and isinstance(rows[0], list) for rows in features]
        pairs = list(zip(features, is_ragged, strict=True))
        ops.EnqueueTPUEmbeddingArbitraryTensorBatch(**attrs).call(
            sample_indices_or_row_splits=[
                np.cumsum([0, *map(len, rows)]).tolist() if ragged else [] for rows, ragged in pairs
            ],
            embedding_indices=[
                [id_ for row in rows for id_ in row] if ragged else rows for rows, ragged in pairs
            ],
            aggregation_weights=weights or [[]] * len(features),
            mode_override=mode,
        )

    def receive(self, core=0):
        count = len(self.config.feature_descriptor or self.config.table_descriptor)
        with tpu.on_core(core):
            return ops.RecvTPUEmbeddingActivations(config=self.config, num_outputs=count).call()[0]

    def send(self, *gradients, core=0, rates=()):
        with tpu.on_core(core):
            send = ops.SendTPUEmbeddingGradients(config=self.config)
            send.call(inputs=gradients, learning_rates=rates)


@pytest.fixture(scope="session")
def make_config():
    return _config


@pytest.fixture(scope="session")
def make_rig():
    return Rig


@pytest.fixture
def table():
    return np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.fixture
def loaded(table):
    """Makes a rig whose one table, trained by SGD at rate 1, holds `table`."""

    def make(*args, **fields):
        rig = Rig(*args, **fields)
        rig.load(parameters=table)
        return rig

    return make
