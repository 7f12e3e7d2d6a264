"""Domains: the values that an input may hold, drawn in a way that suits each dtype."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from opdock.contracts.judging import Array
from opdock.testing import numbers

Values = Literal[
    "ordinary",
    "positive",
    "zeros",
    "ties",
    "tiny",
    "large",
    "rows",
    "extreme",
    "special",
    "sweep",
]
"""The kind of values that a case asks for.

- `ordinary`: of order 1, and not centred on zero, so that a wrong sign does not cancel.
- `positive`: ordinary values without their signs, so that a long sum grows. In float16 they are
  smaller, so that it fits.
- `zeros`: ordinary values, with a slice and some other elements cleared.
- `ties`: few distinct values, among them zero, whole numbers and exact halves.
- `tiny` and `large`: ordinary values, scaled so far that their products still fit the dtype.
- `rows`: ordinary values, which `Draw.array` then shifts, scales or makes equal by rows.
- `extreme`: the limits of an integer type, and in a wide domain the whole finite range.
- `special`: NaN, infinities and signed zeros among others.
- `sweep`: ordinary values, in whose place the kit puts every value of the dtype.
"""

_SHARE_OF_ZEROS = 0.2
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0)
# Where formulas switch branches, saturate, or overflow an exponential in one of the dtypes.
_LANDMARKS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 11.0, 20.0, 88.0, 90.0, 104.0, 709.0, 750.0)
_STRINGS = (
    *(b"", b"a", b"Z", b" padded ", b"MiXed Case 42", b"tab\tand\nnewline", b"nul\0inside"),
    *(text.encode() for text in ("naïve Ünï", "ЖУК жук", "日本語", "🙂")),
    b"Longer than a string that is stored inline, so it lives on the heap.",
)


@dataclass(frozen=True)
class Domain:
    """A set of values. Start from `ANY`, `WIDE` or `between`, and narrow it with the methods."""

    low: float = -math.inf
    high: float = math.inf
    typical: tuple[float, float] | None = None
    """The range of ordinary values, where gradients are checked too."""
    is_wide: bool = False
    """It reaches over the dtype's whole finite range, where intermediate results may overflow."""
    has_zero: bool = True
    has_special: bool = True
    has_ties: bool = False
    """Even its ordinary values repeat."""
    fills_integers: bool = False
    """Even its ordinary integers lie anywhere in the range, as packed or quantized weights do."""

    def mostly(self, low: float, high: float) -> "Domain":
        """The same values, with the ordinary ones in this range."""
        return replace(self, typical=(low, high))

    def nonzero(self) -> "Domain":
        """Without zero."""
        return replace(self, has_zero=False)

    def finite(self) -> "Domain":
        """Without NaN and infinities."""
        return replace(self, has_special=False)

    def draw(
        self, rng: np.random.Generator, shape: tuple[int, ...], dtype: str, values: Values
    ) -> Array:
        """An array of this shape and dtype."""
        count = math.prod(shape)
        flat: Array
        if dtype == "string":
            flat = np.array(_STRINGS, object)[rng.integers(len(_STRINGS), size=count)]
        elif dtype == "bool":
            # Also nearly all true or all false, or else All and Any would have one answer.
            flat = rng.random(count) < rng.choice([0.5, 0.5, 1 / (count + 1), 1 - 1 / (count + 1)])
        elif numbers.is_integer(dtype):
            flat = self._integers(rng, count, numbers.numpy_dtype(dtype).name, values)
        else:
            flat = self._floats(rng, count, dtype, values)
            if numbers.is_complex(dtype):
                flat = flat.astype(np.complex128)
                flat.imag = self._imaginary_parts()._floats(rng, count, dtype, values)
        array = flat.reshape(shape)
        if values == "zeros" and dtype != "string" and self._holds_zero and array.size > 1:
            array[rng.random(shape) < _SHARE_OF_ZEROS] = 0
            array[rng.integers(len(array))] = 0
        with np.errstate(all="ignore"):
            return array.astype(numbers.numpy_dtype(dtype), copy=False)

    def holds(self, special: float) -> bool:
        """Whether this NaN or infinity is among its values."""
        return self.has_special and (math.isnan(special) or self.low <= special <= self.high)

    @property
    def _holds_zero(self) -> bool:
        return self.has_zero and self.low <= 0 <= self.high

    def _imaginary_parts(self) -> "Domain":
        """Of either sign, so that complex numbers reach every quadrant."""
        reach = max(abs(self.low), abs(self.high))
        return replace(self, low=-reach, high=reach, typical=None, has_zero=True)

    def _integers(self, rng: np.random.Generator, count: int, dtype: str, values: Values) -> Array:
        limits = np.iinfo(dtype)
        low, high = math.ceil(max(self.low, limits.min)), math.floor(min(self.high, limits.max))
        reach = 2 if self.has_ties or values == "ties" else 100 if values == "large" else 11
        centre = min(max(0, low), high)
        near_zero = (max(low, centre - reach), min(high, centre + reach + 1))
        usual = (low, high) if self.fills_integers and values != "ties" else near_zero
        drawn: Array = rng.integers(*usual, size=count, dtype=dtype, endpoint=True)
        if values in ("extreme", "special"):
            anywhere = rng.integers(low, high, size=count, dtype=dtype, endpoint=True)
            # Most are shifted, so that every magnitude is as likely as every other.
            shifts = rng.integers(-limits.bits // 2, limits.bits, size=count)
            anywhere >>= np.maximum(shifts, 0).astype(dtype)
            edges = [v for v in (low, low + 1, -1, 0, 1, high - 1, high) if low <= v <= high]
            drawn = _mixed(rng, drawn, np.clip(anywhere, low, high), 0.5)
            drawn = _mixed(rng, drawn, rng.choice(np.array(edges, dtype), count), 0.3)
        if not self.has_zero:
            drawn[drawn == 0] = 1 if high > 0 else -1
        return drawn

    def _floats(self, rng: np.random.Generator, count: int, dtype: str, values: Values) -> Array:
        low, high = self.typical or (max(self.low, -2.3), min(self.high, 3.1))
        ordinary = rng.uniform(low, high, count)
        # Squares and long sums of the scaled values stay normal numbers of the dtype.
        has_little_room = numbers.float_format(dtype).largest < 1e5
        scale = 8.0 if has_little_room else 2.0**20
        drawn = ordinary
        if values == "ties" or (self.has_ties and values == "ordinary"):
            drawn = np.round(2 * ordinary) / 2
        elif values == "positive":
            drawn = np.abs(ordinary) / (scale if has_little_room else 1)
        elif values == "tiny":
            drawn = ordinary / scale
        elif values == "large":
            drawn = ordinary * min(scale / 2, 64)
        elif values == "extreme" and self.is_wide:
            drawn = _mixed(rng, ordinary, _anywhere(rng, count, dtype), 0.5)
            drawn = _mixed(rng, drawn, _edge_values(rng, count, dtype), 0.4)
        elif values == "extreme":
            ends = [end for end in (self.low, 0.0, self.high) if math.isfinite(end)]
            drawn = _mixed(rng, ordinary, rng.choice(ends, count), 0.3)
        elif values == "special" and self.is_wide:
            drawn = _mixed(rng, ordinary, np.round(ordinary), 0.4)
        if drawn is not ordinary:
            drawn = np.where((self.low <= drawn) & (drawn <= self.high), drawn, ordinary)
        if values == "special" and self.has_special and count:
            drawn = self._with_special(rng, drawn)
        # Devices differ in whether they flush subnormal numbers, so none is drawn.
        drawn[np.abs(drawn) < numbers.float_format(dtype).smallest_normal] *= 0
        if not self.has_zero:
            drawn[drawn == 0] = high
        return drawn

    def _with_special(self, rng: np.random.Generator, drawn: Array) -> Array:
        """Sometimes a single one, so that a sum or a product has finite results beside it."""
        allowed = list(filter(self.holds, _SPECIAL))
        special = rng.choice(allowed, drawn.size)
        share = 0.6 if self.is_wide else rng.choice([0.0, 0.0, 0.1, 0.6])
        mixed = _mixed(rng, drawn, special, share)
        mixed[rng.integers(drawn.size)] = special[0]
        return mixed


def in_words(domain: Domain) -> str:
    """Say which values a domain holds."""
    bounds = {"from": domain.low, "up to": domain.high}
    parts = [
        "the dtype's whole range" if domain.is_wide else "moderate, tiny and large",
        *(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound)),
    ]
    if not domain.has_zero:
        parts.append("not 0")
    return ", ".join([*parts, "with NaN and infinities" if domain.has_special else "finite"])


def between(low: float, high: float) -> Domain:
    """The finite values from `low` to `high`, both included."""
    return Domain(low, high, typical=(low, high), has_special=False)


def _mixed(rng: np.random.Generator, base: Array, others: Any, share: float) -> Array:
    return np.where(rng.random(base.size) < share, others, base)


def _anywhere(rng: np.random.Generator, count: int, dtype: str) -> Array:
    """Half of them over every exponent, and half over those of everyday use."""
    _, smallest, largest = numbers.float_format(dtype)
    lowest, highest = math.log2(smallest), math.log2(largest) - 0.01
    everyday = rng.uniform(max(lowest, -24), min(highest, 24), count)
    exponents = _mixed(rng, everyday, rng.uniform(lowest, highest, count), 0.5)
    return np.asarray(np.exp2(exponents) * rng.choice([-1, 1], count))


def _edge_values(rng: np.random.Generator, count: int, dtype: str) -> Array:
    eps, smallest, largest = numbers.float_format(dtype)
    neighbours = (1 + eps, 1 - eps / 2, 0.5 - eps / 4, 1 / eps + 1, 0.5 / eps + 0.5)
    edges = [v for v in (*_LANDMARKS, *neighbours, eps, smallest, largest) if v <= largest]
    return np.asarray(rng.choice(edges, count) * rng.choice([-1, 1], count) + 0.0)


ANY = Domain()
"""Any value that leaves room for sums and products, and NaN and infinities."""
WIDE = Domain(is_wide=True)
"""Every value of the dtype. It suits elementwise ops, and ops that must not overflow."""
FINITE = ANY.finite()
"""As `ANY`, without NaN and infinities."""
NONZERO = WIDE.nonzero()
"""As `WIDE`, without zero."""
POSITIVE = Domain(low=0, typical=(0.2, 3.1), has_zero=False)
"""As `ANY`, above zero."""
UNIT = between(0, 1)
"""From 0 to 1."""
TIES = Domain(is_wide=True, has_ties=True)
"""As `WIDE`, with many equal values in every case."""
