"""The default recurrent kernels in a plain tf.function, against Keras, torch and TensorFlow."""

from collections.abc import Iterator

from contenders import Case, block_lstm, cudnn, keras_layer, torch_layer
from harness import Row, compare, geometric_mean, interleave, show

SIZES = [(100, 32, 128, 256), (200, 1, 64, 128), (50, 64, 512, 512)]
PASSES = {False: "forward", True: "forward with backward"}


def timed(case: Case) -> dict[str, list[float]]:
    work = {"CudnnRNNV3": cudnn(case), "torch": torch_layer(case)}
    if case.is_plain:
        work["Keras"] = keras_layer(case)
        if case.mode == "lstm":
            work["BlockLSTM"] = block_lstm(case)
    return interleave(work)


def at_each_size(
    work: str, seconds: list[dict[str, list[float]]], ours: str, peer: str
) -> list[Row]:
    return [
        compare(f"{work}, {size}", times[ours], peer, times[peer])
        for size, times in zip(SIZES, seconds, strict=True)
    ]


def summed_up(work: str, rows: list[Row], target: float) -> Iterator[Row]:
    yield from rows
    yield geometric_mean(f"**{work}**", rows, target)


def plain_rows(training: bool) -> Iterator[Row]:
    passes = PASSES[training]
    lstm, gru = (
        [timed(Case(*size, mode=mode, training=training)) for size in SIZES]
        for mode in ("lstm", "gru")
    )
    for work, seconds, ours, target in (
        (f"CudnnRNNV3 LSTM, {passes}", lstm, "CudnnRNNV3", 1.0 if training else 1.2),
        (f"BlockLSTM, {passes}", lstm, "BlockLSTM", 1.0 if training else 1.2),
        (f"CudnnRNNV3 GRU, {passes}", gru, "CudnnRNNV3", 1.0),
    ):
        yield from summed_up(work, at_each_size(work, seconds, ours, "torch"), target)
    against_keras = [
        row
        for name, seconds in (("LSTM", lstm), ("GRU", gru))
        for row in at_each_size(f"CudnnRNNV3 {name}, {passes}", seconds, "CudnnRNNV3", "Keras")
    ]
    work = f"CudnnRNNV3 LSTM and GRU, {passes}"
    yield from summed_up(work, against_keras, 1 / 2.5 if training else 1 / 1.7)


def variant_rows(training: bool) -> Iterator[Row]:
    for name, settings in (
        ("two-layer bidirectional LSTM", {"layers": 2, "bidirectional": True}),
        ("LSTM with ragged lengths", {"ragged": True}),
    ):
        work = f"CudnnRNNV3 {name}, {PASSES[training]}"
        seconds = [timed(Case(*size, training=training, **settings)) for size in SIZES]
        yield from summed_up(work, at_each_size(work, seconds, "CudnnRNNV3", "torch"), 1.0)


def native_row() -> Row:
    case = Case(*SIZES[0], training=True)
    seconds = interleave({"ours": block_lstm(case), "native": block_lstm(case, "native")})
    work = f"BlockLSTM, {PASSES[True]}, {SIZES[0]}"
    return compare(work, seconds["ours"], "BlockLSTM with BlockLSTMGrad", seconds["native"], 1 / 3)


def rows() -> Iterator[Row]:
    yield native_row()
    for training in PASSES:
        yield from plain_rows(training)
        yield from variant_rows(training)


if __name__ == "__main__":
    show(rows())
