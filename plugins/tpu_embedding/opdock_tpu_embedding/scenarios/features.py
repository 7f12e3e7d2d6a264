"""Random batches, drawn as lists of ids and then written in the form that each Enqueue op takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from opdock import Array
from opdock_tpu_embedding.reference import Cell


@dataclass(frozen=True)
class FeatureSpec:
    table: int
    shape: tuple[int, ...]
    """Of its cells. In the legacy form it is (batch, columns)."""
    form: Literal["dense", "rows", "coordinates", "pairs", "splits"]
    """Its indices: none, row numbers, cell coordinates, (row, position) or row splits."""
    weighted: bool = False
    is_sequence: bool = False
    """The last axis counts positions, and nothing is combined."""

    def draw(self, rng: np.random.Generator, vocabulary: int) -> list[Cell]:
        """The input's rows. Some are empty, one repeats an id, and a sequence overflows."""
        count = math.prod(self.shape[:-1] if self.is_sequence else self.shape)
        longest = self.shape[-1] + 1 if self.is_sequence else 4
        lengths = np.ones(count, int)
        if self.form != "dense":
            lengths = rng.permutation([longest, 0, *rng.integers(1, longest, count - 2)])
        rows: list[Cell] = []
        for length in lengths:
            # The last id is never drawn, so every table has a row that lazy updates must spare.
            ids = rng.integers(vocabulary - 1, size=length)
            if length > 2:
                ids[2] = ids[0]
            weights = rng.integers(2, 16, length) / 8 if self.weighted else np.ones(length)
            rows.append(list(zip(ids.tolist(), weights.tolist(), strict=True)))
        return rows

    def cells(self, rows: Sequence[Cell]) -> list[Cell]:
        if not self.is_sequence:
            return list(rows)
        return [row[position : position + 1] for row in rows for position in range(self.shape[-1])]

    def encode(self, rows: Sequence[Cell]) -> tuple[Array, Array, Array]:
        """Its indices, ids and weights."""
        ids = [id_ for row in rows for id_, _ in row]
        weights = [weight for row in rows for _, weight in row] if self.weighted else []
        return np.array(self._indices(rows)), np.array(ids), np.array(weights)

    def _indices(self, rows: Sequence[Cell]) -> Sequence[object]:
        pairs = [(number, k) for number, row in enumerate(rows) for k in range(len(row))]
        match self.form:
            case "dense":
                return []
            case "rows":
                return [number for number, _ in pairs]
            case "pairs":
                return pairs
            case "splits":
                return [sum(map(len, rows[:end])) for end in range(len(rows) + 1)]
            case "coordinates" if self.is_sequence:
                return [(number, k, 0) for number, k in pairs]
            case "coordinates":
                return [(*np.unravel_index(number, self.shape), k) for number, k in pairs]
