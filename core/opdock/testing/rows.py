"""Rows that are far from ordinary ones: shifted, scaled, tiny or of equal values.

They show an exponential that overflows, a variance that cancels, and an epsilon in the wrong place.
"""

from typing import NamedTuple

import numpy as np

from opdock.contracts.judging import Array
from opdock.testing import numbers
from opdock.testing.domains import Domain

_FAR = 10_000.0
_FAR_IN_FLOAT16 = 1_000.0
"""10,000 would leave no room for a product."""


class _Change(NamedTuple):
    shift: float = 0.0
    scale: float = 1.0
    is_equal: bool = False
    by_row: bool = False
    """Only some rows change, and their shifts have both signs."""


ROW_CHANGES = {
    "shifted by 100": _Change(shift=100),
    "scaled by 10,000": _Change(scale=_FAR),
    "shifted by -100": _Change(shift=-100),
    "scaled by 100": _Change(scale=100),
    "with some rows shifted by 10,000": _Change(shift=_FAR, by_row=True),
    "with some tiny rows": _Change(scale=1e-3, by_row=True),
    "with some rows of equal values": _Change(is_equal=True, by_row=True),
    "shifted by -10,000": _Change(shift=-_FAR),
    "with some rows scaled by 100": _Change(scale=100, by_row=True),
    "shifted by 10,000": _Change(shift=_FAR),
}


def _far_in(dtype: str) -> float:
    is_narrow = numbers.is_inexact(dtype) and numbers.float_format(dtype).largest <= _FAR**2
    return _FAR_IN_FLOAT16 if is_narrow else _FAR


def row_change_in_words(how: str, dtype: str) -> str:
    """A key of `ROW_CHANGES`, with the number that this dtype gets."""
    return how.replace(f"{_FAR:,.0f}", f"{_far_in(dtype):,.0f}")


def with_changed_rows(array: Array, how: str, domain: Domain, rng: np.random.Generator) -> Array:
    """A row lies along the last axis. A value that would leave the domain stays as it is."""
    if not (numbers.is_inexact(array.dtype) and array.ndim and array.size):
        return array
    change, values = ROW_CHANGES[how], numbers.widen(array)
    limits = numbers.float_format(numbers.name_of(array.dtype))
    far = _far_in(numbers.name_of(array.dtype))
    shift, scale = np.clip([change.shift, change.scale], -far, far)

    # By turns, so that even two rows differ: up, down, and unchanged.
    count = array.size // array.shape[-1]
    turns = rng.permutation(count).reshape(*array.shape[:-1], 1) if change.by_row else np.zeros(1)
    signs = np.where(turns % 2, -1, 1)
    is_chosen = turns % (3 if shift else 2) < (2 if shift else 1)
    changed = (values[..., :1] if change.is_equal else values) * scale + signs * shift

    size = np.abs(changed)
    fits = (limits.smallest_normal <= size) & (size <= limits.largest)
    is_inside = (domain.low <= changed.real) & (changed.real <= domain.high)
    return np.where(is_chosen & fits & is_inside, changed, values).astype(array.dtype)
