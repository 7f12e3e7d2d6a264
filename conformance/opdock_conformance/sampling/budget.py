"""How many cases each check gets."""

import enum
import math
from dataclasses import dataclass, replace
from typing import NamedTuple


class Standing(enum.IntEnum):
    """Where a choice of dtypes stands among a kernel's. The earlier ones get more cases."""

    FIRST_DTYPE = 0
    OTHER_DTYPE = 1
    OTHER_TYPES = 2
    """A dtype again, with other values of the other type attributes."""


class _Row(NamedTuple):
    """Numbers of cases in the quick profile, by standing."""

    usual: tuple[int, int, int]
    on_a_runtime: tuple[int, int, int]
    """Each new shape costs a runtime a conversion."""
    is_costly: bool = False
    """Each case is large and runs many times, so only the first dtype gets more of them."""


_CASES = {
    "shapes": _Row((12, 3, 2), (8, 2, 1)),
    "empty": _Row((10, 3, 2), (2, 1, 1)),
    "values": _Row((30, 8, 4), (8, 2, 1)),
    "edges": _Row((20, 10, 4), (8, 2, 1)),
    "special": _Row((14, 8, 4), (8, 2, 1)),
    "sizes": _Row((15, 4, 2), (2, 1, 1)),
    "long": _Row((3, 1, 1), (2, 1, 1)),
    "pairs of sizes": _Row((15, 1, 0), (1, 0, 0)),
    "rows": _Row((70, 20, 10), (30, 10, 10)),
    "long sums": _Row((3, 6, 1), (2, 3, 1)),
    "empty sums": _Row((4, 1, 1), (4, 1, 1)),
    "threads": _Row((3, 1, 1), (2, 1, 1), is_costly=True),
    "gradients": _Row((10, 4, 2), (3, 1, 1)),
    "large gradients": _Row((4, 2, 1), (2, 1, 1), is_costly=True),
    "pairs of gradient sizes": _Row((10, 1, 0), (1, 0, 0), is_costly=True),
    "steps": _Row((4, 1, 1), (1, 1, 1)),
}
_AMPLE_FACTOR = 3


@dataclass(frozen=True)
class Budget:
    standing: Standing
    is_full: bool
    is_runtime: bool
    effort: float
    repeats_other_work: bool
    """Whether the code under test is mostly tested elsewhere, so that it gets the next row."""

    @property
    def is_thorough(self) -> bool:
        """Whether these dtypes get every attribute, size and input in turn."""
        return self._row_index == Standing.FIRST_DTYPE

    @property
    def is_ample(self) -> bool:
        """Whether they get several times the quick profile's cases, in traced checks too."""
        return self.is_full and self.standing == Standing.FIRST_DTYPE and self.is_thorough

    def for_cases_of(self, purpose: str) -> "Budget":
        stays_quick = _CASES[purpose].is_costly and self.standing > Standing.FIRST_DTYPE
        return replace(self, is_full=False) if stays_quick else self

    def count(self, purpose: str) -> int:
        row, index = _CASES[purpose], self.for_cases_of(purpose)._row_index
        count = (row.on_a_runtime if self.is_runtime else row.usual)[index]
        return math.ceil(count * self.effort * (_AMPLE_FACTOR if self.is_ample else 1))

    @property
    def _row_index(self) -> int:
        """The full profile moves every dtype up a row."""
        row = max(self.standing - self.is_full, Standing.FIRST_DTYPE) + self.repeats_other_work
        return min(row, Standing.OTHER_TYPES)
