"""Every layer and op that `port` accepts, and random architectures, against tf-keras' result."""

import json
import random
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import opdock
from opdock_cudnn.keras2 import configs, op_layers

old = pytest.importorskip("tf_keras")
L = old.layers
pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
# Padding at the end, at the start, in the middle, and none.
IDS = np.array([[1, 2, 3, 0], [0, 0, 4, 1], [2, 0, 1, 3], [3, 3, 1, 2]], "int32")
OTHER_IDS = np.array([[1, 0, 3, 2], [0, 1, 4, 0], [2, 1, 1, 0], [0, 3, 1, 2]], "int32")


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def randomize(model):
    for weight in model.weights:
        if weight.dtype.is_floating:
            low = 0.1 if "variance" in weight.name else -0.9
            weight.assign(RNG.uniform(low, 0.9, weight.shape))
    for layer in model.layers:
        layer.finalize_state()  # Normalization caches its weights.


def assert_ports(model, inputs, folder, edit=lambda config: config):
    """Ports the model, and compares its outputs, masks and weights. Returns the new model."""
    randomize(model)
    model.save(folder / "old.h5")
    with h5py.File(folder / "old.h5", "r+") as file:
        file.attrs["model_config"] = edit(file.attrs["model_config"])
    opdock.port(folder / "old.h5", folder / "new.keras")
    assert b"opdock" not in zipfile.ZipFile(folder / "new.keras").read("config.json")
    ported = keras.saving.load_model(folder / "new.keras")
    tensors = tf.nest.map_structure(tf.constant, inputs)
    got, wanted = (tf.nest.flatten(each(tensors, training=False)) for each in (ported, model))
    for name, actual, desired in zip(model.output_names, got, wanted, strict=True):
        assert actual.shape == desired.shape, name
        assert actual.dtype.is_floating == desired.dtype.is_floating, name
        np.testing.assert_allclose(actual, desired, rtol=1e-4, atol=2e-5, err_msg=name)
        masks = [getattr(output, "_keras_mask", None) for output in (actual, desired)]
        if masks[1] is not None:
            np.testing.assert_array_equal(*masks, err_msg=f"the mask of {name}")
    trainable = [
        sorted(np.asarray(weight).tobytes() for weight in each.trainable_weights)
        for each in (ported, model)
    ]
    assert trainable[0] == trainable[1]
    return ported


def spatial_layers(rank):
    def layer(stem, *args, **kwargs):
        return getattr(L, stem.format(rank))(*args, **kwargs)

    layers = [
        layer("Conv{}D", 2, 2, strides=2, padding="same", activation="hard_sigmoid"),
        layer("Conv{}DTranspose", 2, 3, strides=2, padding="same"),
        layer("Conv{}DTranspose", 2, 2, strides=3, output_padding=1),
        layer("AveragePooling{}D", 3, 2, "same"),
        layer("MaxPooling{}D", 2),
        layer("GlobalAveragePooling{}D"),
        layer("GlobalMaxPooling{}D", keepdims=True),
        layer("Cropping{}D", 1),
        layer("UpSampling{}D"),
        layer("ZeroPadding{}D"),
        layer("SpatialDropout{}D", 0.5),
    ]
    if rank < 3:
        layers += [
            layer("DepthwiseConv{}D", 2, depth_multiplier=2),
            layer("SeparableConv{}D", 2, 2, dilation_rate=2),
        ]
    return layers


def sequence_layers():
    cells = [L.LSTMCell(2), L.GRUCell(2), L.SimpleRNNCell(3)]
    activations = ("elu", "exponential", "gelu", "hard_sigmoid", "mish", "selu", "softmax")
    activations += ("softplus", "softsign", "swish", tf.nn.leaky_relu, tf.nn.log_softmax)
    return [
        *(L.Activation(activation) for activation in activations),
        *(L.ELU(0.5), L.LeakyReLU(), L.PReLU(shared_axes=[1]), L.ReLU(0.7, 0.2, 0.1)),
        *(L.ThresholdedReLU(0.3), L.Softmax(1), L.Identity(), L.Masking(0.5)),
        *(L.Dense(2, L.LeakyReLU(0.4)), L.Conv1D(2, 2, padding="causal")),
        *(L.BatchNormalization(axis=1), L.LayerNormalization([1, 2]), L.UnitNormalization()),
        *(L.GroupNormalization(3), L.Normalization(), L.Rescaling(2.0, 1.0)),
        *(L.AlphaDropout(0.5), L.Dropout(0.5), L.GaussianDropout(0.5), L.GaussianNoise(1.0)),
        *(L.ActivityRegularization(0.1), L.EinsumDense("abc,cd->abd", (None, 2), bias_axes="d")),
        *(L.Flatten("channels_first"), L.Permute((2, 1)), L.Reshape((-1, 5))),
        L.Discretization([-0.5, 0.5]),
        L.LSTM(2, activation="hard_sigmoid", recurrent_activation="hard_sigmoid"),
        L.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid", implementation=1),
        L.SimpleRNN(2, go_backwards=True, return_sequences=True),
        L.RNN(cells),
        L.Bidirectional(L.GRU(2, go_backwards=True, return_sequences=True), "ave"),
        L.TimeDistributed(L.RepeatVector(2)),
    ]


def every_layer():
    arrays = {rank: normal(2, *[5] * rank, 3) for rank in (1, 2, 3, 4)}
    arrays |= {"other": normal(2, 5, 3), "ids": IDS[:2], "words": np.array([["a"], ["x"]])}
    x = {
        key: old.Input(array.shape[1:], dtype="string" if key == "words" else array.dtype.name)
        for key, array in arrays.items()
    }
    pair = [x[1], x["other"]]
    outputs = [layer(x[1]) for layer in sequence_layers()]
    for rank in (1, 2, 3):
        outputs += [layer(x[rank]) for layer in spatial_layers(rank)]
        outputs.append(getattr(L, f"ConvLSTM{rank}D")(1, 2)(x[rank + 1]))
    for_images = [
        *(L.UpSampling2D(interpolation="bilinear"), L.Resizing(3, 8), L.CenterCrop(2, 3)),
        *(L.RandomBrightness(0.5), L.RandomContrast(0.5), L.RandomFlip(), L.RandomRotation(0.5)),
        *(L.RandomTranslation(0.5, 0.5), L.RandomZoom(0.5)),
    ]
    outputs += [layer(x[2]) for layer in for_images]
    for_pairs = [getattr(L, name)() for name in sorted(configs.ELEMENTWISE_MERGES)]
    for_pairs += [L.Concatenate(1), L.Dot(2, normalize=True), L.AdditiveAttention()]
    for_pairs += [L.Attention(use_scale=True), L.Attention(score_mode="concat")]
    outputs += [layer(pair) for layer in for_pairs]
    outputs.append(L.MultiHeadAttention(2, 3)(*pair, use_causal_mask=True))
    for_ids = [L.Embedding(5, 2), L.Hashing(3), L.CategoryEncoding(5, "count")]
    outputs += [layer(x["ids"]) for layer in [*for_ids, L.IntegerLookup(vocabulary=[3, 1])]]
    outputs.append(L.StringLookup(vocabulary=["b", "a"])(x["words"]))
    return old.Model(list(x.values()), outputs), list(arrays.values())


def test_every_accepted_layer_computes_what_it_did(tmp_path):
    model, inputs = every_layer()
    classes = {type(layer).__name__ for layer in model._flatten_layers()}
    assert configs.ACCEPTED - classes == set()
    assert_ports(model, inputs, tmp_path)


def test_an_activation_with_weights(tmp_path):
    model = old.Sequential([L.Dense(3, L.PReLU(), input_shape=(3,))])
    model(normal(1, 3))
    assert len(assert_ports(model, normal(8, 3), tmp_path).weights) == 3


def test_slicing_and_arithmetic(tmp_path):
    x, y = old.Input((4, 3)), old.Input((4, 3))
    positive, table = tf.abs(x) + 0.5, [1.0, 2.0, 3.0]
    unary = (tf.negative, tf.sign, tf.square, tf.exp, tf.sin, tf.cos, tf.tanh, tf.sigmoid, tf.floor)
    unary += (tf.nn.relu, tf.nn.softplus, tf.stop_gradient, tf.zeros_like, tf.ones_like)
    binary = (tf.divide, tf.maximum, tf.minimum, tf.math.squared_difference, tf.equal, tf.not_equal)
    reductions = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod)
    outputs = [
        *(x[:, -1], x[..., ::-2], x[:, None, 1:3, 0], x[1:], x[0]),
        *(x + y, 1 - x, x * table, table / positive, x // 0.3, x % 0.3, positive**y),
        *(x < y, x <= 0.1, (x > y) & (x >= 0), ~(x > 0) | (y > 0)),
        *(function(x) for function in unary),
        *(function(positive) for function in (tf.sqrt, tf.math.rsqrt, tf.math.log, tf.math.log1p)),
        *(function(x, y) for function in binary),
        *(function(x, axis=[1], keepdims=True) for function in reductions),
        *(tf.reduce_any(x > 0, 1), tf.reduce_all(x > -1, -1), tf.identity(x) * 2),
        *(tf.nn.softmax(x, 1), tf.math.l2_normalize(x, 1), tf.matmul(x, y, transpose_b=True)),
        *(x @ np.ones((3, 2), "float32"), tf.cast(x, tf.int32), tf.clip_by_value(x, -0.5, 0.2)),
        *(tf.where(x > 0, x, y), tf.concat([x, y], 1), tf.stack([x, y], -1)),
        *(*tf.split(x, 2, 1), *tf.split(x, [1, -1], 2), *tf.unstack(x, axis=2)),
        *(tf.squeeze(tf.expand_dims(x, 1), 1), tf.reshape(x, [-1, 6]), tf.transpose(x, [0, 2, 1])),
        *(tf.tile(x, [1, 2, 1]), tf.reverse(x, [1, 2])),
        # Keras 3 would give its ops these names.
        *(L.Add(name=name)([x, y]) for name in ["add", *(f"add_{n}" for n in range(1, 9))]),
    ]
    model = old.Model([x, y], outputs)
    called = {layer.symbol.rpartition(".")[2] for layer in model.layers if hasattr(layer, "symbol")}
    assert set(op_layers.FUNCTIONS) - called == {"strided_slice"}
    keras.backend.clear_session()
    assert_ports(model, [normal(2, 4, 3), normal(2, 4, 3)], tmp_path)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
def test_arithmetic_on_integers_is_exact_and_keeps_its_dtype(tmp_path, dtype):
    x = old.Input((4, 3), dtype=dtype)
    outputs = [tf.reduce_mean(x, 1), tf.reduce_sum(x, 1), tf.reduce_prod(x, 2), x % 7, x / 3]
    if np.dtype(dtype).itemsize > 1:  # TensorFlow has no product of narrower matrices.
        outputs += [tf.matmul(x, x, transpose_b=True), x @ np.full((3, 2), 3, dtype)]
    model, limits = old.Model(x, outputs), np.iinfo(dtype)
    values = RNG.integers(max(limits.min, -(2**55)), min(limits.max, 2**55), (2, 4, 3), dtype)
    ported = assert_ports(model, values, tmp_path)
    for actual, desired in zip(ported(values), model(values), strict=True):
        np.testing.assert_array_equal(actual, desired, strict=True)


def test_the_op_layers_of_tensorflow_2_0(tmp_path):
    from tf_keras.src.engine.base_layer import TensorFlowOpLayer

    def as_node(function, *inputs):
        specs = [tf.TensorSpec(x.shape) for x in inputs]
        op = tf.function(function).get_concrete_function(*specs).outputs[0].op.inputs[0].op
        constants = {
            index: tf.get_static_value(tensor)
            for index, tensor in enumerate(op.inputs)
            if tensor.op.type == "Const"
        }
        node, name = op.node_def.SerializeToString(), f"{op.name}_{old.backend.get_uid('node')}"
        return TensorFlowOpLayer(node, name, constants)(list(inputs))

    x, y = old.Input((4, 3)), old.Input((4, 3))
    outputs = [
        as_node(lambda x: x[:, None, -1, ..., :0:-1], x),
        as_node(lambda x: 1 - x, x),
        as_node(lambda x: tf.reduce_mean(x, 1, keepdims=True), x),
        as_node(lambda x: tf.squeeze(x, [1]), as_node(lambda x: tf.expand_dims(x, 1), x)),
        as_node(lambda x, y: tf.concat([x, y], -1), x, y),
        as_node(lambda x, y: tf.stack([x, y], 2), x, y),
        as_node(lambda x, y: tf.matmul(x, y, adjoint_a=True), x, y),
    ]
    assert_ports(old.Model([x, y], outputs), [normal(2, 4, 3), normal(2, 4, 3)], tmp_path)


def test_masks_reach_every_layer_as_they_did(tmp_path):
    ids, other_ids, letters = old.Input((4,), dtype="int32"), old.Input((4,)), old.Input((4, 4))
    a, b = (L.Embedding(5, 3, mask_zero=True)(x) for x in (ids, other_ids))
    plain, mean = L.Embedding(5, 3)(ids), L.GlobalAveragePooling1D()
    spelled = L.TimeDistributed(L.Embedding(5, 3, mask_zero=True))(letters)
    word_model = old.Sequential([L.Embedding(5, 3, mask_zero=True, input_length=4), L.GRU(3)])
    sequences = [
        *(getattr(L, name)()([a, b]) for name in sorted(configs.ELEMENTWISE_MERGES)),
        *(L.Add()([a, plain]), L.Concatenate()([plain, a]), L.Concatenate(1)([a, b])),
        *(L.Identity()(a), L.Rescaling(2.0)(a), L.Conv1D(2, 1)(a), a * 2, L.Masking()(a * 2)),
        *(L.TimeDistributed(L.Dense(2))(a), L.TimeDistributed(L.GRU(2))(spelled)),
        L.TimeDistributed(word_model)(letters),
        L.GRU(3, return_sequences=True)(a, initial_state=mean(b)),
        L.LSTM(2, return_sequences=True, go_backwards=True)(a),
        L.SimpleRNN(2, return_sequences=True)(plain, mask=ids > 1),
        *L.Bidirectional(L.SimpleRNN(2, return_sequences=True), None)(a),
        *(L.Attention()([b, a], use_causal_mask=True), L.AdditiveAttention()([plain, a])),
        L.MultiHeadAttention(2, 3)(a, b, use_causal_mask=True),
        L.MultiHeadAttention(2, 3)(plain, plain, attention_mask=L.Dot(2)([a, b]) > 0.3),
    ]
    softmax = L.Softmax()(plain[..., 0], mask=ids > 2)
    model = old.Model([ids, other_ids, letters], [*sequences, *map(mean, sequences), softmax])
    spellings = np.stack([IDS, OTHER_IDS, IDS * [[1], [0], [1], [1]], IDS]).astype("float32")
    assert_ports(model, [IDS, OTHER_IDS.astype("float32"), spellings], tmp_path)


def test_a_model_whose_masks_need_no_help_keeps_its_form(tmp_path):
    layers = [L.Embedding(5, 3, mask_zero=True, input_length=4), L.Dropout(0.5)]
    layers += [L.Dense(2), L.Bidirectional(L.SimpleRNN(2))]
    ported = assert_ports(old.Sequential(layers), IDS, tmp_path)
    assert isinstance(ported, keras.Sequential)
    assert [layer.name for layer in ported.layers] == [layer.name for layer in layers]


def test_a_masked_output_trains_with_the_old_loss(tmp_path):
    layers = [L.Embedding(5, 3, mask_zero=True, input_length=4)]
    layers += [L.SimpleRNN(2, return_sequences=True), L.Dense(2, activity_regularizer="l2")]
    model = old.Sequential(layers)
    ported, y = assert_ports(model, IDS, tmp_path), normal(4, 4, 2)
    for each in (ported, model):
        each.compile("sgd", "mse")
    assert ported.train_on_batch(IDS, y) == pytest.approx(model.train_on_batch(IDS, y), rel=1e-5)


def test_a_masked_bidirectional_of_standalone_keras_repeats_the_previous_step(tmp_path):
    ids = old.Input((4,), dtype="int32")
    x = L.Embedding(5, 2, mask_zero=True)(ids)
    layers = [
        L.Bidirectional(L.SimpleRNN(2, return_sequences=True), mode)
        for mode in ("concat", "sum", "mul", "ave", None)
    ]
    layers.append(L.Bidirectional(L.LSTM(2, return_sequences=True, return_state=True)))
    for both in layers:
        both.forward_layer.zero_output_for_mask = both.backward_layer.zero_output_for_mask = False
    states = [L.Dense(2)(L.GlobalAveragePooling1D()(x)) for _ in range(4)]
    outputs = [*(both(x) for both in layers), layers[-1](x, initial_state=states)]
    model = old.Model(ids, tf.nest.flatten(outputs))
    assert_ports(model, IDS, tmp_path, lambda text: text.replace(', "time_major": false', ""))


def tower(*layers, name=None):
    y = x = old.Input((4, 4))
    for layer in layers:
        y = layer(y)
    return old.Model(x, y, name=name)


def towers(shared):
    x, outer = old.Input((4, 4)), old.Sequential([old.Input((4, 4)), shared])
    halves = [tower(shared), tower(L.Dense(4), shared), shared, outer]
    return old.Model(x, [half(x) for half in halves])


def sequentials(shared):
    halves = [old.Sequential([old.Input((4, 4)), shared, L.Dense(4)]) for _ in range(2)]
    return tower(*halves)


def one_model_in_two(shared):
    inner = tower(shared)
    return old.Sequential([old.Input((4, 4)), tower(tower(inner), tower(inner)), inner])


def wrapped_twice(shared):
    inner = old.Sequential([old.Input((4,)), shared])
    dense = L.Dense(4)
    return tower(*(L.TimeDistributed(each) for each in (inner, dense, inner, dense)))


@pytest.mark.parametrize("build", [towers, sequentials, one_model_in_two, wrapped_twice])
def test_a_shared_layer_stays_one_layer(tmp_path, build):
    assert_ports(build(L.Dense(4)), normal(2, 4, 4), tmp_path)


@pytest.mark.parametrize("initializer", ["ones", "normal"])
def test_layers_that_only_have_the_same_name_stay_apart(tmp_path, initializer):
    halves = [tower(L.Dense(4, kernel_initializer=initializer, name="same")) for _ in range(2)]
    model = tower(*halves) if initializer == "ones" else old.Sequential(halves)
    model.save(tmp_path / "old.h5")
    opdock.port(tmp_path / "old.h5", tmp_path / "new.keras")
    assert len(keras.saving.load_model(tmp_path / "new.keras").weights) == 4


@pytest.mark.parametrize("in_a_model", [False, True])
def test_a_layer_shared_with_a_wrapper_is_refused(tmp_path, in_a_model):
    shared = L.Dense(4, name="shared")
    inner = old.Sequential([old.Input((4,)), shared]) if in_a_model else shared
    model = tower(shared, L.TimeDistributed(inner))
    with pytest.raises(opdock.UnportableError, match=r"/shared .* same layer as shared"):
        assert_ports(model, normal(2, 4, 4), tmp_path)


class RandomArchitecture:
    """Every tensor is [batch, 4, 4], so that many weights have one shape and any two can merge."""

    def __init__(self, seed):
        self.random, self.layers = random.Random(seed), []

    def model(self):
        inputs = [old.Input((4,), dtype="int32") for _ in range(2)]
        has_masks = self.random.random() < 0.7
        embedded = [
            L.Embedding(5, 4, mask_zero=has_masks and self.random.random() < 0.7)(x) for x in inputs
        ]
        last = self.graph(embedded, depth=0)
        model = old.Model(inputs, [last, L.GlobalAveragePooling1D()(last)])
        for layer in self.layers:
            if self.random.random() < 0.25:
                layer.trainable = False
        return model

    def graph(self, tensors, depth):
        for _ in range(self.random.randint(2, 3)):
            is_shared = self.layers and self.random.random() < 0.25
            layer = self.random.choice(self.layers) if is_shared else self.layer(depth)
            tensors.append(layer(self.random.choice(tensors)))
        # All are merged, so that none is left out of the model.
        merged = tensors[0]
        for tensor in tensors[1:]:
            merge = self.random.choice([L.Add, L.Average, L.Maximum, L.Multiply, L.Concatenate])
            merged = merge()([merged, tensor])
            if merge is L.Concatenate:
                merged = L.Dense(4)(merged)
        return merged

    def layer(self, depth):
        def recurrent(units):
            kind = self.random.choice([L.LSTM, L.GRU, L.SimpleRNN])
            return kind(units, return_sequences=True, go_backwards=self.random.random() < 0.3)

        def sequential():
            first = [old.Input((4, 4))] if self.random.random() < 0.5 else []
            return old.Sequential([*first, self.layer(depth + 1), self.layer(depth + 1)])

        def functional():
            x = old.Input((4, 4))
            return old.Model(x, self.graph([x], depth + 1))

        makers = [
            lambda: L.Dense(4, self.random.choice(["tanh", "hard_sigmoid"])),
            L.BatchNormalization,
            lambda: L.Conv1D(4, 2, padding="same"),
            lambda: recurrent(4),
            lambda: L.Bidirectional(recurrent(2)),
            lambda: L.TimeDistributed(L.Dense(4)),
        ]
        if depth < 2:
            makers += [sequential, functional]
        self.layers.append(layer := self.random.choice(makers)())
        return layer


@pytest.mark.parametrize(
    "seed", [0, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))]
)
def test_a_random_architecture(seed, tmp_path):
    assert_ports(RandomArchitecture(seed).model(), [IDS, OTHER_IDS], tmp_path)


def test_weights_are_found_by_name_when_the_architecture_hides_what_was_frozen(tmp_path):
    both = L.Bidirectional(L.SimpleRNN(2, return_sequences=True))
    shared = L.Dense(4, name="dense/shared")
    halves = [old.Sequential([old.Input((4, 4)), shared, L.Dense(4)]) for _ in range(2)]
    x = old.Input((4, 4))
    model = old.Model(x, old.Sequential([old.Input((4, 4)), *halves, both])(x))
    both.forward_layer.trainable = False
    assert '"trainable": false' not in json.dumps(model.get_config())
    randomize(model)
    model.save(tmp_path / "old.h5")
    opdock.port(tmp_path / "old.h5", tmp_path / "new.keras")
    inputs = normal(2, 4, 4)
    ported = keras.saving.load_model(tmp_path / "new.keras")
    np.testing.assert_allclose(ported(inputs), model(inputs), atol=1e-5)
