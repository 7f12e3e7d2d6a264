"""The emulator against others' work: TensorFlow's tests on real TPUs, and its CPU kernels."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from opdock import ops

# The data of the tests in tensorflow/python/tpu/tests: watched, favorited and friends on each core.
VIDEO = np.arange(32, dtype=np.float32).reshape(8, 4)
USER = VIDEO.reshape(16, 2)
IDS = [
    ([[0], [0, 1]], [[0, 1], [1]], [[3], [0, 1, 2]]),
    ([[0, 1], [1]], [[0], [0, 1]], [[3], [0, 1, 2]]),
]
FIRST, BOTH, SECOND, FRIENDS = [0, 1, 2, 3], [4, 6, 8, 10], [4, 5, 6, 7], [[6, 7], [2, 3]]
ACTIVATIONS = [([FIRST, BOTH], [BOTH, SECOND], FRIENDS), ([BOTH, SECOND], [FIRST, BOTH], FRIENDS)]
SUMMED = np.array([8, 13, 18, 23])

# Algorithm, initial slots, video rows 0 and 1, user rows 0 to 3, and slots of video row 0.
ONE_STEP = {
    "StochasticGradientDescent": (
        {"stochastic_gradient_descent": {}},
        {},
        [-0.8, -0.3, 0.2, 0.7, 2.8, 3.3, 3.8, 4.3],
        [-0.06667, 0.9, 1.93333, 2.9, 3.93333, 4.9, 5.4, 6.3],
        [],
    ),
    "Adagrad": (
        {"adagrad": {}},
        {"accumulators": 0.1},
        [-0.09992, 0.90003, 1.90002, 2.90001, 3.90003, 4.90002, 5.90001, 6.90001],
        [-0.09035, 0.90465, 1.90965, 2.90465, 3.90965, 4.90465, 5.90014, 6.9001],
        [[64.1, 169.1, 324.1, 529.1]],
    ),
    "ADAM": (
        {"adam": {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-7, "use_sum_inside_sqrt": True}},
        {"momenta": 0, "velocities": 0},
        np.arange(8) - 0.31623,
        np.arange(8) - 0.31623,
        [0.1 * SUMMED, 0.001 * SUMMED**2],
    ),
    "FTRL": (
        {"ftrl": {"lr_power": -0.5}},
        {"accumulators": 0.1, "linears": 0},
        [-0.09992, 0.87571, 1.86488, 2.85877, 3.79466, 4.80703, 5.81378, 6.81803],
        [-0.09035, 0.60314, 1.05251, 2.00012, 2.19536, 3.3971, 5.58435, 6.5842],
        [[64.1, 169.1, 324.1, 529.1], [8, -113.876, -335.731, -657.578]],
    ),
    "AdagradMomentum": (
        {
            "adagrad_momentum": {
                "momentum": 0.9,
                "use_nesterov": True,
                "exponent": 3,
                "beta2": 0.9,
                "epsilon": 0.1,
            }
        },
        {"accumulators": 0, "momenta": 0},
        [-0.81446, 0.03939, 0.92832, 1.83662, 3.065, 3.94868, 4.8538, 5.77253],
        [-0.24141, 0.6751, 1.75859, 2.6751, 3.75859, 4.6751, 5.26294, 6.22221],
        [0.1 * SUMMED**2, [4.28666, 5.05584, 5.64042, 6.12307]],
    ),
}


@pytest.fixture
def videos_and_users(make_rig):
    def make(title="StochasticGradientDescent", shapes=([2], [2], [2]), weights=None):
        algorithm, slots, *_ = ONE_STEP[title]
        common = {"algorithm": algorithm, "learning_rate": {"constant": 0.1}}
        tables = [{**common, "rows": len(t), "dimension": t.shape[1]} for t in (VIDEO, USER)]
        rig = make_rig(tables, list(zip((0, 0, 1), shapes, strict=True)), num_tensor_cores=2)
        for position, values in enumerate((VIDEO, USER)):
            filled = {name: np.full_like(values, start) for name, start in slots.items()}
            rig.load(title, position, parameters=values, **filled)
        for core, ids in enumerate(IDS):
            rig.enqueue(*ids, weights=weights, device_ordinal=core, combiners=["sum", "mean"])
        return rig

    return make


@pytest.mark.parametrize("title", ONE_STEP)
def test_one_step_as_on_a_tpu(videos_and_users, title):
    rig = videos_and_users(title)
    for core, expected in enumerate(ACTIVATIONS):
        activations = rig.receive(core)
        for ours, theirs in zip(activations, expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-6)
        rig.send(*(activation / 2 for activation in activations), core=core)
    *_, video_rows, user_rows, video_slots = ONE_STEP[title]
    for position, rows in enumerate((video_rows, user_rows)):
        trained = np.ravel(rig.retrieve(title, position).parameters)
        assert_allclose(trained, [*rows, *range(8, 32)], rtol=0, atol=1e-5)
    # In float32, 1 - beta2 is 0.001 to only five digits.
    assert_allclose([slot[0] for slot in rig.retrieve(title)[1:]], video_slots, rtol=2e-5)


def test_sequences_as_on_a_tpu(videos_and_users):
    rig = videos_and_users(shapes=([2, 2], [2, 2], [2, 3]))
    received = [rig.receive(core) for core in range(2)]
    assert_array_equal(received[0][0], [[FIRST, [0, 0, 0, 0]], [FIRST, SECOND]])
    assert_array_equal(received[0][2], [[[6, 7], [0, 0], [0, 0]], [[0, 1], [2, 3], [4, 5]]])
    for core, activations in enumerate(received):
        rig.send(*map(tf.ones_like, activations), core=core)
    assert_allclose(rig.retrieve(table=0)[0], VIDEO - 0.6 * (VIDEO < 8), rtol=1e-6)
    assert_allclose(rig.retrieve(table=1)[0], USER - 0.2 * (USER < 8), rtol=1e-6)


def test_weights_as_on_a_tpu(videos_and_users):
    rig = videos_and_users(weights=[[0.5] * 3, [], [0.5] * 4])
    for core, expected in enumerate(ACTIVATIONS):
        for ours, theirs, factor in zip(rig.receive(core), expected, (0.5, 1, 1), strict=True):
            assert_allclose(ours, np.multiply(theirs, factor), rtol=1e-6)


def test_a_dynamic_rate_as_on_a_tpu(make_rig):
    rig = make_rig([{"learning_rate": {"dynamic": {"tag": 0}}}], [(0, [1])], num_tensor_cores=2)
    rig.load(parameters=np.zeros((5, 2)))
    for rate, expected in zip((1.0, 0.95, 0.9, 0.85), (0, -1, -1.95, -2.85), strict=True):
        for core in range(2):
            rig.enqueue([0], device_ordinal=core)
            assert_allclose(rig.receive(core)[0], [[expected] * 2], rtol=1e-6)
            rig.send([[0.5, 0.5]], core=core, rates=[rate])


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_lookups_and_gradients_are_those_of_serving(make_rig, combiner):
    rng, api = np.random.default_rng(0), tf.tpu.experimental.embedding
    start = rng.standard_normal((11, 3), np.float32)
    table = api.TableConfig(11, 3, tf.constant_initializer(start), combiner=combiner, name="t")
    features = [api.FeatureConfig(table, max_sequence_length=n) for n in (0, 0, 2, 0)]
    serving = api.TPUEmbeddingForServing(features, optimizer=None)
    shapes = [(0, [4]), (0, [4]), (0, [4, 2]), (0, [4])]
    rig = make_rig([{"rows": 11, "dimension": 3}], shapes, num_tensor_cores=2)
    rig.load(parameters=start)
    expected = start.copy()
    for core in range(2):
        lengths = rng.permutation(4)
        ragged, other, sequence, weights = (
            tf.RaggedTensor.from_row_lengths(values, lengths)
            for values in (*rng.integers(11, size=(3, 6)), rng.random(6, np.float32) + 0.5)
        )
        sparse, dense = other.to_sparse(), tf.constant(rng.integers(11, size=4))
        ops.EnqueueTPUEmbeddingArbitraryTensorBatch(device_ordinal=core, combiners=[combiner]).call(
            sample_indices_or_row_splits=[
                ragged.row_splits,
                sparse.indices,
                sequence.row_splits,
                [],
            ],
            embedding_indices=[ragged.values, sparse.values, sequence.values, dense],
            aggregation_weights=[weights.values, weights.values, [], []],
            mode_override="train",
        )
        with tf.GradientTape() as tape:
            theirs = serving(
                [ragged, sparse, sequence, dense], [weights, weights.to_sparse(), None, None]
            )
        for ours, served in zip(rig.receive(core), theirs, strict=True):
            assert_allclose(ours, served, rtol=1e-5, atol=1e-6)
        upstream = [tf.constant(rng.standard_normal(t.shape, np.float32)) for t in theirs]
        rig.send(*upstream, core=core)
        gradient = tape.gradient(theirs, serving.embedding_tables[table], upstream)
        expected -= tf.convert_to_tensor(gradient).numpy()
    assert_allclose(rig.retrieve().parameters, expected, rtol=1e-5, atol=1e-6)


RMS = {"rho": 0.875, "momentum": 0.5, "epsilon": 0.125}
FTRL = {"l1": 0.25, "l2": 0.125, "lr_power": -0.75}
NESTEROV = {"momentum": 0.75, "use_nesterov": True}
RATE = 0.25


@pytest.mark.parametrize("status", ["ENABLED", "DISABLED"])
@pytest.mark.parametrize(
    ("title", "field", "settings", "kernel", "slot_names"),
    [
        ("Adagrad", "adagrad", {}, "Adagrad", "accum"),
        ("Momentum", "momentum", {"momentum": 0.75}, "Momentum", "accum"),
        ("Momentum", "momentum", NESTEROV, "Momentum", "accum"),
        ("RMSProp", "rms_prop", RMS, "RMSProp", "ms mom"),
        ("CenteredRMSProp", "centered_rms_prop", RMS, "CenteredRMSProp", "ms mom mg"),
        ("Adadelta", "adadelta", {"rho": 0.75, "epsilon": 0.125}, "Adadelta", "accum accum_update"),
        (
            "ProximalAdagrad",
            "proximal_adagrad",
            {"l1": 0.5, "l2": 0.25},
            "ProximalAdagrad",
            "accum",
        ),
        ("FTRL", "ftrl", FTRL, "Ftrl", "accum linear"),
        ("FTRL", "ftrl", {**FTRL, "multiply_linear_by_lr": True}, "Ftrl", "accum linear"),
    ],
)
def test_updates_are_those_of_the_sparse_kernels(
    make_rig, title, field, settings, kernel, slot_names, status
):
    rng = np.random.default_rng(1)
    table = {
        "algorithm": {field: settings},
        "learning_rate": {"constant": RATE},
        "gradient_accumulation_status": status,
        # A limit that never binds keeps Adagrad off the very kernel that judges it here.
        "clipping_limits": {"upper": 1e9},
    }
    rig = make_rig([table], [(0, [4])], num_tensor_cores=2)
    names = ["var", *slot_names.split()]
    start = [rng.random((5, 2), np.float32) / 2 + (name != "mg") for name in names]
    inputs = getattr(ops, f"LoadTPUEmbedding{title}Parameters").schema.input_args
    rig.load(title, **dict(zip(inputs, start, strict=True)))
    variables = [tf.Variable(values) for values in start]
    handles = {name: variable.handle for name, variable in zip(names, variables, strict=True)}
    apply = getattr(tf.raw_ops, f"ResourceSparseApply{kernel}")
    for _ in range(3):
        ids, gradients = rng.integers(4, size=(2, 4)), rng.standard_normal((2, 4, 2), np.float32)
        for core in range(2):
            rig.enqueue(ids[core], device_ordinal=core)
            rig.receive(core)
            rig.send(gradients[core], core=core)
        updates = zip(ids.ravel(), gradients.reshape(8, 2), strict=True)
        if status == "ENABLED":
            updates = [(id_, gradients[ids == id_].sum(0)) for id_ in np.unique(ids)]
        for id_, gradient in updates:
            apply(**handles, **settings, lr=RATE, grad=gradient[None], indices=[id_])
    assert_allclose(rig.retrieve(title), variables, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("lazy", [True, False])
def test_adam_is_the_dense_kernel_without_bias_correction(make_rig, lazy):
    rng, settings = np.random.default_rng(2), {"beta1": 0.75, "beta2": 0.875, "epsilon": 0.125}
    rig = make_rig([{"algorithm": {"adam": {**settings, "use_non_lazy_adam": not lazy}}}])
    start, gradient = rng.random((3, 5, 2), np.float32), rng.standard_normal((5, 2), np.float32)
    rig.load("ADAM", parameters=start[0], momenta=start[1], velocities=start[2])
    rig.enqueue([3, 1])
    rig.receive()
    rig.send(gradient[[3, 1]])
    hit = np.isin(np.arange(5), [1, 3])[:, None]
    variables = [tf.Variable(values) for values in start]
    handles = dict(zip(("var", "m", "v"), (v.handle for v in variables), strict=True))
    tf.raw_ops.ResourceApplyAdam(
        **handles, **settings, beta1_power=0.0, beta2_power=0.0, lr=1.0, grad=gradient * hit
    )
    expected = np.where(hit | (not lazy), variables, start)
    assert_allclose(rig.retrieve("ADAM"), expected, rtol=1e-5, atol=1e-6)
