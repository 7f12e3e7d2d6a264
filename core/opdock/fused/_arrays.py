"""Float32 arrays in compiled code. numba takes seconds to compile numpy's own ways to do this."""

from typing import Any

import numpy as np

from opdock.contracts.judging import Array
from opdock.fused._language import jit, load, prefer_huge_pages, splat, store
from opdock.fused._machine import LANES

_CACHE_LINE_BYTES = 64


@jit
def empty(rows: int, columns: int) -> Array:
    """A new float32 matrix that starts on a cache line. Its elements are not set."""
    size = rows * columns
    memory = np.empty(size + _CACHE_LINE_BYTES // 4, np.float32)
    address: Any = np.int64(memory.ctypes.data)
    prefer_huge_pages(address, 4 * size)
    start = -address % _CACHE_LINE_BYTES // 4
    return memory[start : start + size].reshape(rows, columns)


@jit
def zeros(rows: int, columns: int) -> Array:
    """A new float32 matrix of zeros."""
    matrix = empty(rows, columns)
    clear(matrix.reshape(matrix.size))
    return matrix


@jit
def clear(target: Array) -> None:
    """Set a float32 array of rank 1 to zero."""
    for start in range(0, len(target), LANES):
        store(splat(0), target, start)


@jit
def copy(target: Array, source: Array) -> None:
    """Copy a float32 array of rank 1 into another. Where the source is shorter, zeros follow."""
    for start in range(0, len(target), LANES):
        store(load(source, start), target, start)


@jit
def add(target: Array, source: Array) -> None:
    """Add a float32 array of rank 1 to another."""
    for start in range(0, len(target), LANES):
        store(load(target, start) + load(source, start), target, start)


@jit
def sum_rows(target: Array, matrix: Array) -> None:
    """Set `target` to the sum of the matrix's rows."""
    clear(target)
    for row in range(len(matrix)):
        add(target, matrix[row])
