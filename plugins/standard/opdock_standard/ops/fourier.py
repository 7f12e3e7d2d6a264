"""Discrete Fourier transforms over the last axes."""

from collections.abc import Mapping

import numpy as np

from opdock import Array
from opdock.testing import FINITE, Draw, Normwise, Sample, Samples
from opdock_standard.family import Family

family = Family("Fourier")

TRANSFORMS = Normwise(16)
LONGEST = 8191
"""A prime, for which transforms take their slowest path."""
LONGEST_SIDE = 1031
PADDED_IN_PYTHON = "the kernel does not pad its input, which tf.signal does for it"


def signals(axes: int, longest: int = LONGEST) -> Samples:
    def samples(draw: Draw) -> Sample:
        """Batches of rank 0 to 3, and any lengths, primes among them."""
        shape = draw.shape(max_rank=3) + [draw.size(1, longest) for _ in range(axes)]
        return {"input": draw.array("input", shape, FINITE)}

    return samples


family.add("FFT", lambda input: np.fft.fft(input), signals(1), TRANSFORMS)
family.add("IFFT", lambda input: np.fft.ifft(input), signals(1), TRANSFORMS)
family.add("FFT2D", lambda input: np.fft.fft2(input), signals(2, LONGEST_SIDE), TRANSFORMS)
family.add("IFFT2D", lambda input: np.fft.ifft2(input), signals(2, LONGEST_SIDE), TRANSFORMS)


def real_signals(draw: Draw) -> Sample:
    """Batches of rank 0 to 3, and even and odd lengths, which may crop or pad the input."""
    batch, length = draw.shape(max_rank=3), draw.size(1, LONGEST)
    is_inverse = draw.schema.name == "IRFFT"
    needed = length // 2 + 1 if is_inverse else length
    surplus = draw.choice([0, 0, 0, 0, 1, 3, -1])
    given = max(needed + surplus, 1)
    if surplus < 0:
        draw.optional(PADDED_IN_PYTHON)
    input = draw.array("input", [*batch, given], FINITE)
    if is_inverse:  # The spectrum of a real signal is real at 0, and at half the sampling rate.
        input.imag[..., 2 * np.arange(given) % length == 0] = 0
    return {"input": input, "fft_length": [length]}


def have_one_precision(types: Mapping[str, str]) -> bool:
    return (types["Treal"] == "float32") == (types["Tcomplex"] == "complex64")


@family.spec("RFFT", samples=real_signals, compare=TRANSFORMS, valid_types=have_one_precision)
def rfft(input: Array, fft_length: Array) -> Array:
    return np.fft.rfft(input, fft_length.item())


@family.spec("IRFFT", samples=real_signals, compare=TRANSFORMS, valid_types=have_one_precision)
def irfft(input: Array, fft_length: Array) -> Array:
    return np.fft.irfft(input, fft_length.item())


def real_planes(draw: Draw) -> Sample:
    """Batches of rank 0 to 3, and even and odd lengths, which may crop or pad either axis."""
    batch, lengths = draw.shape(max_rank=3), [draw.size(1, LONGEST_SIDE) for _ in range(2)]
    (rows, columns), is_inverse = lengths, draw.schema.name == "IRFFT2D"
    surplus = draw.choice(
        [(0, 0), (0, 0), (0, 0), (0, 0), (1, 0), (0, 3), (2, 1), (0, -1), (-1, 0)]
    )
    if min(surplus) < 0:
        draw.optional(PADDED_IN_PYTHON)
    given = np.maximum(np.add([rows, columns // 2 + 1 if is_inverse else columns], surplus), 1)
    input = draw.array("input", [*batch, *given.tolist()], FINITE)
    if is_inverse:  # In a real signal's spectrum, these columns are their own mirror images.
        own = np.flatnonzero(2 * np.arange(given[1]) % columns == 0)
        for row in range(min(rows, given[0])):
            mirror = -row % rows
            if mirror == row:
                input.imag[..., row, own] = 0
            else:
                input[..., row, own] = input[..., mirror, own].conj() if mirror < given[0] else 0
    return {"input": input, "fft_length": lengths}


@family.spec("RFFT2D", samples=real_planes, compare=TRANSFORMS, valid_types=have_one_precision)
def rfft2d(input: Array, fft_length: Array) -> Array:
    return np.fft.rfft2(input, fft_length.tolist())


@family.spec("IRFFT2D", samples=real_planes, compare=TRANSFORMS, valid_types=have_one_precision)
def irfft2d(input: Array, fft_length: Array) -> Array:
    return np.fft.irfft2(input, fft_length.tolist())
