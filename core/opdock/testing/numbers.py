"""Facts about dtypes: their kind, precision and range."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from opdock.contracts.judging import Array

QUANTIZED_DTYPES = ("qint8", "quint8", "qint16", "quint16", "qint32")
"""An array of one of these holds its plain integers, as a tensor's `numpy()` does."""
_WIDE = (np.dtype(np.float64), np.dtype(np.complex128))
_SAFE_SQUARES = 1e-200
"""Below this, a sum of squares may have lost terms that underflowed."""


class FloatFormat(NamedTuple):
    """For a complex dtype, the format of each part."""

    epsilon: float
    smallest_normal: float
    largest: float


def name_of(dtype: Any) -> str:
    """TensorFlow's name for a numpy dtype. A name is returned as it is."""
    if isinstance(dtype, str):
        return dtype
    return "string" if dtype.kind in "OSU" else _numpy_name(dtype)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "string":
        return np.dtype(object)
    if name in QUANTIZED_DTYPES:
        return np.dtype(name.removeprefix("q"))
    import ml_dtypes  # Deferred: it takes a second, which every command would pay.

    return np.dtype(getattr(ml_dtypes, name, name))


def is_inexact(dtype: Any) -> bool:
    """Whether it is a floating-point or a complex dtype."""
    return name_of(dtype).startswith(("float", "bfloat", "complex"))


def is_complex(dtype: Any) -> bool:
    return name_of(dtype).startswith("complex")


def is_integer(dtype: Any) -> bool:
    return name_of(dtype).startswith(("int", "uint", *QUANTIZED_DTYPES))


def is_low_precision(dtype: Any) -> bool:
    """Whether it is a floating-point dtype of 16 bits or fewer."""
    return is_inexact(dtype) and epsilon(dtype) > 1e-4


def epsilon(dtype: Any) -> float:
    """The distance from 1 to the next larger number of this dtype."""
    return float_format(name_of(dtype)).epsilon


@functools.cache
def float_format(name: str) -> FloatFormat:
    import ml_dtypes

    info: Any = ml_dtypes.finfo(numpy_dtype(name))  # type: ignore[no-untyped-call]
    return FloatFormat(float(info.eps), float(info.smallest_normal), float(info.max))


def widen(array: Array) -> Array:
    """A copy, in float64 or complex128 if it is inexact."""
    if array.dtype in _WIDE or not is_inexact(array.dtype):
        return array.copy()
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def root_mean_square(array: Array) -> float:
    """Of the finite elements, computed so that huge ones do not overflow."""
    if type(array) is np.ndarray and array.dtype in _WIDE:  # One pass serves nearly every array.
        squares = float(np.vdot(array, array).real)
        if _SAFE_SQUARES < squares < math.inf:
            return math.sqrt(squares / array.size)
    sizes = np.abs(array[np.isfinite(array)])
    largest = float(sizes.max(initial=0))
    return largest * float(np.sqrt(np.mean(np.square(sizes / largest)))) if largest else 0.0


@functools.cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    # numpy works out a dtype's name in Python, which is slow enough to show in the kit's profile.
    return dtype.name
