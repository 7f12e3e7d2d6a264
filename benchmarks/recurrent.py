"""The recurrent kernels in a tf.function, against torch, ONNX Runtime, Keras and TensorFlow."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from contenders import (
    PRODUCT_FLOPS,
    Case,
    Step,
    block_lstm,
    cudnn,
    keras_layer,
    large_product,
    onnx_lstm,
    torch_layer,
)
from harness import Row, compare, geometric_mean, show

from opdock_conformance.timing import interleave

SIZES = [(100, 32, 128, 256), (200, 1, 64, 128), (50, 64, 512, 512)]
ONE_SEQUENCE = [(100, 1, 32, 64), (200, 1, 64, 128), (100, 1, 256, 256)]
PASSES = {False: "forward", True: "forward and backward"}
PRODUCT = "a large matrix product"

CONTENDERS: Mapping[str, Callable[[Case], Step]] = {
    "fused CudnnRNNV3": partial(cudnn, kernel="fused"),
    "portable CudnnRNNV3": partial(cudnn, kernel="portable"),
    "fused BlockLSTM": partial(block_lstm, kernel="fused"),
    "portable BlockLSTM": partial(block_lstm, kernel="portable"),
    "TensorFlow's BlockLSTM": partial(block_lstm, kernel="native"),
    "torch": torch_layer,
    "Keras": keras_layer,
    "ONNX Runtime": onnx_lstm,
    PRODUCT: lambda case: large_product(),
}
FUSED = "fused CudnnRNNV3"


def rows_of(
    model: str,
    pairs: list[tuple[str, str]],
    sizes: Sequence[tuple[int, int, int, int]] = SIZES,
    **settings: object,
) -> Iterator[Row]:
    """A row for each pair of our contender and a peer, as the mean over all sizes."""
    cases = [Case(*size, **settings) for size in sizes]
    names = dict.fromkeys(name for pair in pairs for name in pair)
    timed = [interleave({name: CONTENDERS[name](case) for name in names}) for case in cases]
    for ours, peer in pairs:
        work = f"{model}, {PASSES[cases[0].training]}, {ours}"
        if peer == PRODUCT:
            yield efficiency(work, cases, timed, ours)
            continue
        headline = ours == FUSED and peer != "Keras" and sizes is SIZES
        yield geometric_mean([compare(work, t[ours], peer, t[peer], headline) for t in timed])


def efficiency(work: str, cases: list[Case], timed: list[dict[str, list[float]]], ours: str) -> Row:
    """Our time for each operation, against that of a large matrix product."""
    rows, shares = [], []
    for case, seconds in zip(cases, timed, strict=True):
        at_full_speed = [each * case.flops / PRODUCT_FLOPS for each in seconds[PRODUCT]]
        rows.append(
            compare(work, seconds[ours], f"the same operations in {PRODUCT}", at_full_speed)
        )
        speed = case.flops / statistics.median(seconds[ours]) / 1e9
        shares.append(f"{speed:.0f} ({1 / rows[-1].ratio:.0%})")
    return replace(geometric_mean(rows), detail=f"GFLOP/s and share by size: {', '.join(shares)}")


def lstm_rows(training: bool) -> Iterator[Row]:
    pairs = [
        (FUSED, "torch"),
        (FUSED, "Keras"),
        (FUSED, PRODUCT),
        ("portable CudnnRNNV3", "torch"),
        ("fused BlockLSTM", "torch"),
        ("portable BlockLSTM", "torch"),
    ]
    if not training:
        pairs.insert(1, (FUSED, "ONNX Runtime"))
    yield from rows_of("LSTM", pairs, training=training)


def lstm_inference() -> Iterator[Row]:
    yield from lstm_rows(training=False)
    yield from rows_of("LSTM at batch 1", [(FUSED, "torch"), (FUSED, "ONNX Runtime")], ONE_SEQUENCE)


def lstm_training() -> Iterator[Row]:
    yield from lstm_rows(training=True)
    names = ("fused BlockLSTM", "portable BlockLSTM", "TensorFlow's BlockLSTM")
    seconds = interleave({name: CONTENDERS[name](Case(*SIZES[0], training=True)) for name in names})
    for ours in names[:2]:
        work = f"LSTM at {SIZES[0]}, {PASSES[True]}, {ours}"
        yield compare(work, seconds[ours], names[2], seconds[names[2]])


def gru() -> Iterator[Row]:
    pairs = [(FUSED, "torch"), (FUSED, "Keras"), ("portable CudnnRNNV3", "torch")]
    for training in PASSES:
        yield from rows_of("GRU", pairs, mode="gru", training=training)


def networks() -> Iterator[Row]:
    for model, settings in (
        ("Two-layer bidirectional LSTM", {"layers": 2, "bidirectional": True}),
        ("LSTM with ragged lengths", {"ragged": True}),
    ):
        for training in PASSES:
            for row in rows_of(model, [(FUSED, "torch")], training=training, **settings):
                yield replace(row, headline=False)


if __name__ == "__main__":
    for section in (lstm_inference, lstm_training, gru, networks):
        show(section())
