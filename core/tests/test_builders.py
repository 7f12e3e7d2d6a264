import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opdock
from opdock import SchemaError, ops


def test_a_setter_returns_a_new_builder():
    plain = ops.LSTMBlockCell()
    clipped = plain.cell_clip(0.5)
    assert plain == ops.LSTMBlockCell() != clipped
    with pytest.raises(AttributeError, match="immutable"):
        plain.cell_clip = 1.0


def test_keywords_and_setters_in_any_order_are_equal():
    chained = ops.LSTMBlockCell().use_peephole(True).cell_clip(2)
    keyworded = ops.LSTMBlockCell(cell_clip=2.0, use_peephole=True)
    assert chained == keyworded
    assert len({chained, keyworded, chained.using("native")}) == 2


def test_repr_shows_what_was_set():
    builder = ops.BlockLSTM().using("native").cell_clip(1.5).named("a").target_device_name("/CPU:0")
    expected = "BlockLSTM(cell_clip=1.5).target_device_name('/CPU:0').using('native').named('a')"
    assert repr(builder) == expected


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))]
)
def test_builders_survive_cloning(clone):
    for op in [*opdock.default_registry().ops(), ops.MatMul]:
        builder = op().using("native").named("node")
        assert clone(builder) == builder


def test_a_pickled_builder_keeps_its_own_registry():
    builder = opdock.Registry(plugins=[]).op("LSTMBlockCell")().cell_clip(1.0)
    restored = pickle.loads(pickle.dumps(builder))
    assert restored.schema is builder.schema is not ops.LSTMBlockCell.schema


@pytest.mark.parametrize(
    ("setter", "value"),
    [
        ("use_peephole", "no"),
        ("use_peephole", 1),
        ("cell_clip", True),
        ("cell_clip", "3"),
        ("cell_clip", None),
        ("cell_clip", np.zeros((2, 2))),
        ("forget_bias", float("nan")),
        ("T", "int32"),
    ],
)
def test_a_bad_attribute_is_refused_by_name(setter, value):
    with pytest.raises(SchemaError, match=f"LSTMBlockCell: attribute {setter} is"):
        getattr(ops.LSTMBlockCell(), setter)(value)


def test_numpy_scalars_and_bytes_are_the_values_that_they_mean():
    assert ops.LSTMBlockCell(use_peephole=np.True_, cell_clip=np.float32(0.5)) == ops.LSTMBlockCell(
        use_peephole=True, cell_clip=0.5
    )
    assert ops.CudnnRNN(rnn_mode=b"gru", seed=np.int64(3)) == ops.CudnnRNN(rnn_mode="gru", seed=3)


def test_misspellings_suggest_the_right_name():
    with pytest.raises(AttributeError, match="did you mean cell_clip"):
        ops.LSTMBlockCell().cel_clip(1.0)
    with pytest.raises(SchemaError, match="did you mean cell_clip"):
        ops.LSTMBlockCell(cel_clip=1.0)
    with pytest.raises(opdock.UnknownOpError, match="did you mean BlockLSTM"):
        ops.BlockLstm  # noqa: B018


def test_a_required_attribute_is_asked_for():
    with pytest.raises(SchemaError, match="Split: attribute num_split is missing"):
        ops.Split().call(split_dim=0, value=[1, 2])


def test_threads_share_a_builder():
    builder = ops.MatMul().transpose_a(True)

    def product(size):
        return builder.call(a=np.ones((size, 1)), b=np.ones((size, 1))).product.numpy().item()

    sizes = [1 + n % 7 for n in range(60)]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(product, sizes)) == sizes
