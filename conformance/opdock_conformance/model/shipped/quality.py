"""How close a quantized tensor is, and whether that is close enough for an output."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opdock import Array, Tolerance
from opdock_conformance.oracle.failures import Failure
from opdock_conformance.results import Quality

MIN_SNR = {"float16": 30.0, "dynamic": 15.0, "int8": 10.0}
"""In dB, by the file's precision."""
LOST = 3.0
"""At fewer dB than this, the noise is about as large as the signal."""
MIN_AGREEMENT = 0.8
MAX_SNR = 150.0
_FEW_CHANNELS = 16
"""Each of so few has a meaning of its own. Among many features, some are always nearly silent."""
_ENOUGH_ROWS = 8
_SILENT_PROBABILITY = 0.05
_CLEAR_LEAD = 0.25
"""By this share of its row's range, the largest element leads in a row that has a clear winner."""


def as_rows(arrays: Sequence[Array]) -> Array:
    """Join the tensors of several calls, with a column for each channel."""
    widths = {array.shape[-1] if array.ndim > 1 else 1 for array in arrays}
    width = max(widths.pop(), 1) if len(widths) == 1 else 1
    return np.concatenate([array.reshape(-1, width) for array in arrays]).astype(np.float64)


def snr(got: Array, expected: Array, axis: int | None = None) -> Array:
    with np.errstate(all="ignore"):
        known = np.isfinite(expected)
        signal = np.square(np.where(known, expected, 0), dtype=np.float64).sum(axis)
        noise = np.square(np.where(known, got - expected, 0), dtype=np.float64).sum(axis)
        ratio = np.where(noise == 0, MAX_SNR, 10 * np.log10(signal / noise))
    return np.asarray(np.clip(np.nan_to_num(ratio, nan=-MAX_SNR), -MAX_SNR, MAX_SNR))


def channel_snrs(got: Array, expected: Array) -> Array:
    """Of each channel that has a signal. A class that no row is likely to be has none."""
    least = _SILENT_PROBABILITY if _are_probabilities(expected) else 0.0
    is_active = np.abs(expected).max(0, initial=0) > least
    return snr(got, expected, 0)[is_active] if is_active.any() else snr(got, expected)[None]


def quality_of(name: str, got: Array, expected: Array) -> Quality:
    """Both are rows of channels."""
    channels = channel_snrs(got, expected)
    has_classes = expected.shape[1] > 1 and len(expected)
    return Quality(
        name=name,
        snr=round(float(snr(got, expected)), 1),
        median_channel=round(float(np.median(channels)), 1),
        worst_channel=round(float(channels.min()), 1),
        top1=round(float(_agreement(got, expected).mean()), 3) if has_classes else None,
    )


def shortfalls(
    quality: Quality, got: Array, expected: Array, precision: str, parts: Array | None
) -> Iterator[str]:
    """Yield why an output is too poor. `parts` has each element's place in a concat."""
    if quality.snr < MIN_SNR[precision]:
        yield (
            f"has a signal-to-noise ratio of {quality.snr:g} dB, "
            f"expected at least {MIN_SNR[precision]:g} for a file of {precision}"
        )
    if parts is not None:
        for part in np.unique(parts):
            own, wanted = got[parts == part], expected[parts == part]
            if np.abs(wanted).max() > 0 and (ratio := snr(own, wanted)) < LOST:
                yield f"has lost part {part + 1:g} of those that it joins, which has {ratio:.1f} dB"
    has_enough = len(expected) >= _ENOUGH_ROWS
    are_few = expected.shape[1] <= _FEW_CHANNELS and not _are_probabilities(expected)
    if has_enough and quality.median_channel < LOST:
        yield f"has lost most channels: the median one has {quality.median_channel:g} dB"
    elif has_enough and are_few and _loses_a_small_channel(got, expected):
        yield f"has lost a channel: the worst one has {quality.worst_channel:g} dB"
    if quality.top1 is not None:
        ordered = np.sort(expected, axis=1)
        is_clear = ordered[:, -1] - ordered[:, -2] > _CLEAR_LEAD * np.ptp(expected, axis=1)
        agreement = _agreement(got, expected)[is_clear]
        is_scores = _are_probabilities(expected) or np.ptp(expected, axis=1).mean() > expected.std()
        if is_scores and len(agreement) >= _ENOUGH_ROWS and agreement.mean() < MIN_AGREEMENT:
            yield f"has the right top-1 in only {agreement.mean():.0%} of the rows with a clear one"


def beyond(tolerance: Tolerance, got: Array, expected: Array) -> Iterator[str]:
    """The user's limit is on the root mean square of the error."""
    error, size = (
        np.sqrt(np.mean(np.square(a))) if a.size else 0 for a in (got - expected, expected)
    )
    if not error <= (allowed := tolerance.atol + tolerance.rtol * size):
        yield f"has a root mean square error of {error:.3g}, and the tolerance is {allowed:.3g}"


def failure_of(quality: Quality, shortfall: str) -> Failure:
    failure = Failure(f"`{quality.name}` {shortfall}", "value", quality.name)
    failure.symptom = replace(failure.symptom, error=10 ** (-quality.snr / 20))
    return failure


def _loses_a_small_channel(got: Array, expected: Array) -> bool:
    """One that is mostly 0, as after a ReLU, has too little signal to tell."""
    is_lost = (snr(got, expected, 0) < LOST) & ((expected != 0).mean(0) > 0.5)
    return bool(is_lost.any())


def _agreement(got: Array, expected: Array) -> Array:
    """Rounding makes ties, so the right class need only be among the largest, unless all are."""
    chosen = np.take_along_axis(got, expected.argmax(1)[:, None], 1)[:, 0]
    is_flat = (np.ptp(got, axis=1) == 0) & (np.ptp(expected, axis=1) > 0)
    return np.asarray((chosen == got.max(1)) & ~is_flat)


def _are_probabilities(rows: Array) -> bool:
    """They lie from 0 to 1, and are not merely small."""
    return bool(rows.size and rows.min() >= 0 and _SILENT_PROBABILITY < rows.max() <= 1 + 1e-6)
