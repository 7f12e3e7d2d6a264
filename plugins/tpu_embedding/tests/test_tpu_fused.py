"""Large steps, which use the fused kernels, against numpy."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

from opdock_tpu_embedding.engine import compiled, fusing

# Odd sizes, and enough ids for several tasks and for two passes of the sort.
ROWS, DIMENSION, BATCH = 1001, 19, 5001
ADAM = {"beta1": 0.75, "beta2": 0.5, "epsilon": 0.25}


def sgd(g, w):
    return [w - 0.5 * g]


def adagrad(g, w, a):
    return [w - 0.5 * g / np.sqrt(a + g**2), a + g**2]


def adam(g, w, m, v, inside=0.0, outside=0.25):
    m, v = 0.75 * m + 0.25 * g, 0.5 * v + 0.5 * g**2
    return [w - 0.5 * m / (np.sqrt(v + inside) + outside), m, v]


RULES = {
    "sgd": ("StochasticGradientDescent", {"stochastic_gradient_descent": {}}, sgd),
    "adagrad": ("Adagrad", {"adagrad": {}}, adagrad),
    "adam": ("ADAM", {"adam": ADAM}, adam),
    "adam inside": (
        "ADAM",
        {"adam": {**ADAM, "use_sum_inside_sqrt": True}},
        lambda *slots: adam(*slots, inside=0.25**2, outside=0.0),
    ),
}
SLOTS = {"Adagrad": ["accumulators"], "ADAM": ["momenta", "velocities"]}

needs_numba = pytest.mark.skipif(
    bool(reason := compiled.embedding_gather.unavailable()), reason=str(reason)
)


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []

    def count(name):
        original = getattr(fusing, name)

        def counted(*args):
            calls.append(name)
            return original(*args)

        monkeypatch.setattr(fusing, name, counted)

    count("look_up")
    count("update")
    return calls


def train_and_compare(make_rig, rule, hosts):
    """One step of a dense and a weighted ragged feature, on one table."""
    title, algorithm, formula = RULES[rule]
    table = {"algorithm": algorithm, "rows": ROWS, "dimension": DIMENSION}
    table["learning_rate"] = {"constant": 0.5}
    rig = make_rig([table], [(0, [BATCH])] * 2, num_hosts=hosts, sharding_strategy="MOD")
    rng, names = np.random.default_rng(0), ["parameters", *SLOTS.get(title, [])]
    slots = rng.uniform(0.5, 1.5, (len(names), ROWS, DIMENSION)).astype(np.float32)
    for shard in range(hosts):
        rig.load(title, shard=shard, **dict(zip(names, slots[:, shard::hosts], strict=True)))

    # Every third row is never looked up, and row 7 so often that it spans two tasks.
    used = np.flatnonzero(np.arange(ROWS) % 3)
    dense = rng.choice(used, BATCH)
    lengths = rng.integers(0, 7, BATCH)
    ragged = np.where(rng.random(lengths.sum()) < 0.6, 7, rng.choice(used, lengths.sum()))
    weights = rng.uniform(-1, 1, len(ragged)).astype(np.float32)
    samples = [part.tolist() for part in np.split(ragged, np.cumsum(lengths)[:-1])]
    rig.enqueue(dense, samples, weights=[np.zeros(0, np.float32), weights])
    matrices = np.zeros((2, BATCH, ROWS))
    matrices[0, np.arange(BATCH), dense] = 1
    np.add.at(matrices[1], (np.repeat(np.arange(BATCH), lengths), ragged), weights)
    assert_allclose(rig.receive(), matrices @ slots[0], rtol=1e-5, atol=1e-5)

    gradients = rng.normal(0, 0.1, (2, BATCH, DIMENSION)).astype(np.float32)
    rig.send(*gradients)
    summed = (matrices.transpose(0, 2, 1) @ gradients).sum(0)
    is_hit = np.isin(np.arange(ROWS), [*dense, *ragged])[:, None]
    expected = np.where(is_hit, formula(summed, *slots), slots)
    for shard in range(hosts):
        trained = rig.retrieve(title, shard=shard)
        assert_allclose(trained, expected[:, shard::hosts], rtol=1e-4, atol=1e-4)


@needs_numba
@pytest.mark.parametrize("rule", RULES)
def test_a_large_step_is_fused_and_right(make_rig, fused_calls, rule):
    train_and_compare(make_rig, rule, hosts=1)
    assert fused_calls == ["look_up", "look_up", "update"]


@needs_numba
def test_each_local_shard_has_its_own_fused_update(make_rig, fused_calls):
    train_and_compare(make_rig, "adagrad", hosts=2)
    assert fused_calls == ["update"] * 2


def test_without_numba_a_large_step_uses_stock_ops(make_rig, fused_calls, monkeypatch):
    monkeypatch.setattr(compiled.embedding_gather, "unavailable", lambda: "numba does not load")
    train_and_compare(make_rig, "adagrad", hosts=1)
    assert not fused_calls


def test_a_small_step_compiles_nothing(loaded, fused_calls):
    rig = loaded()
    rig.enqueue([0, 1])
    rig.send(*rig.receive())
    assert not fused_calls


@needs_numba
def test_the_kernels_refuse_an_index_out_of_range_and_change_nothing():
    table = tf.Variable(tf.ones((3, 2)))
    unscaled = {"is_scaled": False, "scales": []}
    update = {"parameters": table, "gradients": tf.ones((2, 2)), "lr": 1.0, **unscaled}
    for call in (
        lambda: compiled.embedding_gather(table=table, ids=[0, -1]),
        lambda: compiled.embedding_combine(table=table, ids=[3], targets=[0], cells=1, **unscaled),
        lambda: compiled.embedding_combine(table=table, ids=[0], targets=[1], cells=1, **unscaled),
        lambda: compiled.embedding_sgd(ids=[0, 3], sources=[0, 1], **update),
        lambda: compiled.embedding_sgd(ids=[0, 1], sources=[0, 2], **update),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match="an index is"):
            call()
    assert (table.numpy() == 1).all()
