"""Matrix products, and ops on the diagonals of matrices."""

import math
import string
from typing import Any

import numpy as np

from opdock import Array
from opdock.testing import ANY, FINITE, IDENTICAL, WIDE, Accumulates, Draw, Sample, masking_overflow
from opdock_standard.family import OVERFLOW, Family
from opdock_standard.indexing import expect_shape, limit_size, zeros

family = Family("Matrices")


# Products.


def factors(draw: Draw) -> Sample:
    """Two matrices or batches of them, either one transposed. Batches broadcast where they may."""
    first, second = draw.inputs
    flags = ("transpose_a", "transpose_b") if first == "a" else ("adj_x", "adj_y")
    if draw.schema.name == "MatMul":
        batches: list[list[int]] = [[], []]
    elif draw.schema.name == "BatchMatMul":
        batches = 2 * [draw.shape(max_rank=2)]
    else:
        batches = draw.broadcast_shapes(2, max_rank=3)
    rows, columns, inner = draw.size(), draw.size(), draw.size()
    limit_size(draw, [*np.broadcast_shapes(*batches), rows, columns])
    sample: Sample = {flag: draw.boolean() for flag in flags}
    left = [inner, rows] if sample[flags[0]] else [rows, inner]
    right = [columns, inner] if sample[flags[1]] else [inner, columns]
    sample[first] = draw.array(first, batches[0] + left)
    sample[second] = draw.array(second, batches[1] + right)
    return sample


def matmul(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    return np.asarray((a.T if transpose_a else a) @ (b.T if transpose_b else b))


def adjoint_of(matrices: Array) -> Array:
    return np.asarray(np.conj(matrices).swapaxes(-1, -2))


def batch_matmul(x: Array, y: Array, *, adj_x: bool, adj_y: bool) -> Array:
    return np.asarray((adjoint_of(x) if adj_x else x) @ (adjoint_of(y) if adj_y else y))


def mixed_batch_matmul(x: Array, y: Array, **attrs: Any) -> Any:
    """The inputs are converted to the output's dtype before they are multiplied."""
    if "int" in attrs["Tout"]:
        x, y = x.astype(attrs["Tout"]), y.astype(attrs["Tout"])
    return masking_overflow(batch_matmul)(x, y, adj_x=attrs["adj_x"], adj_y=attrs["adj_y"])


for op, product in (
    ("MatMul", masking_overflow(matmul)),
    ("BatchMatMul", masking_overflow(batch_matmul)),
    ("BatchMatMulV2", masking_overflow(batch_matmul)),
):
    family.add(op, product, factors, Accumulates(3), unspecified=OVERFLOW)


def _mixed_terms(x: Array, y: Array, *, adj_x: bool, adj_y: bool) -> Array:
    """`Accumulates` would keep the signs of an integer input."""
    return batch_matmul(np.abs(x * 1.0), np.abs(y * 1.0), adj_x=adj_x, adj_y=adj_y)


family.add(
    "BatchMatMulV3",
    mixed_batch_matmul,
    factors,
    Accumulates(3, scale=_mixed_terms),
    unspecified=OVERFLOW,
)


def equations(draw: Draw) -> Sample:
    """One or two operands, whose labels are kept, summed, contracted or repeated, in any order.

    Some have an ellipsis anywhere among the labels, for axes that broadcast.
    """
    operands: list[list[str]] = [[] for _ in range(draw.choice([2, 2, 2, 1]))]
    output: list[str] = []
    sizes: dict[str, int] = {}

    def insert(labels: list[str], label: str) -> None:
        labels.insert(draw.integer(0, len(labels)), label)

    for label in string.ascii_letters[24 : 24 + draw.rank(0, 5)]:
        sizes[label] = draw.size()
        holders = draw.choice([operands, operands, operands[:1], operands[-1:]])
        repeating = holders[:1] if draw.boolean(0.12) else []
        for labels in holders + repeating:
            insert(labels, label)
        if draw.boolean(0.6):
            insert(output, label)
    batches: list[list[int]] = [[] for _ in operands]
    if draw.boolean(0.3):
        batches = draw.broadcast_shapes(len(operands), max_rank=2)
        for labels in (*operands, output):
            insert(labels, "...")

    def shape(labels: list[str], batch: Any) -> list[int]:
        return [n for label in labels for n in (batch if label == "..." else [sizes[label]])]

    shapes = list(map(shape, operands, batches))
    output_shape = shape(output, np.broadcast_shapes(*batches))
    if max(map(len, [*shapes, output_shape])) > 6:
        draw.reject("a tensor has more than 6 axes")
    limit_size(draw, [*sizes.values(), *np.broadcast_shapes(*batches)], most=2**21)
    # A kernel may sum such a label before it multiplies, which changes what an infinity gives.
    has_own_sums = bool((set(operands[0]) ^ set(operands[-1])) - set(output))
    return {
        "inputs": [draw.array("inputs", s, FINITE if has_own_sums else ANY) for s in shapes],
        "equation": f"{','.join(map(''.join, operands))}->{''.join(output)}",
    }


def einsum(inputs: list[Array], *, equation: str) -> Array:
    return np.array(np.einsum(equation, *inputs))


family.add(
    "Einsum", masking_overflow(einsum), equations, Accumulates(3), effort=2, unspecified=OVERFLOW
)


def vector_pairs(draw: Draw) -> Sample:
    """Two tensors of one shape, of rank 1 to 5, whose last axis has 3 elements."""
    shape = [*draw.shape(max_rank=4), 3]
    return {"a": draw.array("a", shape), "b": draw.array("b", shape)}


def cross(a: Array, b: Array) -> Array:
    expect_shape("b", b, a.shape)
    return np.cross(a, b)


def _cross_terms(a: Array, b: Array) -> Array:
    return np.asarray(np.roll(a, 1, -1) * np.roll(b, 2, -1) + np.roll(a, 2, -1) * np.roll(b, 1, -1))


family.add(
    "Cross",
    masking_overflow(cross),
    vector_pairs,
    Accumulates(scale=_cross_terms),
    unspecified=OVERFLOW,
)


# The diagonal of a tensor with twice as many axes.


def diagonals(draw: Draw) -> Sample:
    """A diagonal of rank 1 to 3, or the tensor of twice that rank which holds it."""
    shape, (name,) = [draw.size(largest=300) for _ in range(draw.rank(1, 3))], draw.inputs
    limit_size(draw, 2 * shape)
    return {name: draw.array(name, shape if name == "diagonal" else 2 * shape, WIDE)}


@family.spec("Diag", samples=diagonals, compare=IDENTICAL)
def diag(diagonal: Array) -> Array:
    return np.diag(diagonal.ravel()).reshape(2 * diagonal.shape)


@family.spec("DiagPart", samples=diagonals, compare=IDENTICAL)
def diag_part(input: Array) -> Array:
    shape = input.shape[: input.ndim // 2]
    expect_shape("input", input, 2 * shape)
    return input.reshape(2 * [math.prod(shape)]).diagonal().reshape(shape)


# Bands of matrices.


def bands(draw: Draw) -> Sample:
    """Batches of matrices of any shape, and widths up to their size. A negative one keeps all."""
    shape = draw.shape(2, 5)

    def width(name: str, size: int) -> int:
        drawn = draw.integer(-2, 0 if draw.at_limits(0) else size)
        return draw.or_limit(name, drawn) if drawn < 0 else drawn

    return {
        "input": draw.array("input", shape, WIDE),
        "num_lower": width("num_lower", shape[-2]),
        "num_upper": width("num_upper", shape[-1]),
    }


@family.spec("MatrixBandPart", samples=bands, compare=IDENTICAL)
def band_part(input: Array, num_lower: Array, num_upper: Array) -> Array:
    rows, columns = input.shape[-2:]
    above = np.arange(columns) - np.arange(rows)[:, None]
    in_band = ((num_lower < 0) | (-above <= num_lower)) & ((num_upper < 0) | (above <= num_upper))
    return np.where(in_band, input, zeros((), input))


def _packing(rows: int, columns: int, k: Any, align: str) -> tuple[Array, Array, Array]:
    """How the diagonals `k` are packed: which places are used, and the row and column of those.

    The packed form has a row for each diagonal, the highest first, or is a vector for only one.
    """
    low, high = np.ravel(k)[[0, -1]].tolist()
    offsets = np.arange(high, low - 1, -1)[:, None]
    lengths = np.minimum(rows + np.minimum(offsets, 0), columns - np.maximum(offsets, 0))
    above, below = align.split("_")
    is_right_aligned = np.where(offsets >= 0, above == "RIGHT", below == "RIGHT")
    along = np.arange(lengths.max()) - is_right_aligned * (lengths.max() - lengths)
    is_used = (along >= 0) & (along < lengths)
    row, column = along + np.maximum(-offsets, 0), along + np.maximum(offsets, 0)
    return is_used[0] if low == high else is_used, row[is_used], column[is_used]


def matrix_diagonals(draw: Draw) -> Sample:
    """Batches of matrices of any shape. A V3 op gets any range of diagonals and each alignment."""
    batch, is_v3 = draw.shape(max_rank=2), "k" in draw.inputs
    rows, columns = draw.size(int(is_v3)), draw.size(int(is_v3))
    if "input" not in draw.inputs and not is_v3:
        rows = columns = min(columns, 300)
    limit_size(draw, [*batch, rows, columns])
    sample: Sample = {}
    packed: tuple[int, ...] = (min(rows, columns),)
    if is_v3:
        low = draw.integer(1 - rows, columns - 1)
        high = low if draw.boolean(0.25) else draw.integer(low, min(columns - 1, low + 40))
        sample["k"] = draw.choice([low, [low], [low, low]]) if low == high else [low, high]
        packed = _packing(rows, columns, sample["k"], "LEFT_LEFT")[0].shape
    if "num_rows" in draw.inputs:
        # Without sizes, the op makes the smallest square matrix that holds the diagonals.
        side = packed[-1] + max(low, -high, 0)
        infers = draw.boolean(0.3) and max(high, -low) < side <= 300
        sample["num_rows"], sample["num_cols"] = (-1, -1) if infers else (rows, columns)
    shapes = {"input": [*batch, rows, columns], "diagonal": [*batch, *packed], "padding_value": []}
    wanted = (name for name in draw.inputs if name in shapes)
    return sample | {name: draw.array(name, shapes[name], WIDE) for name in wanted}


@family.spec("MatrixSetDiag", "MatrixSetDiagV3", samples=matrix_diagonals, compare=IDENTICAL)
def set_diag(input: Array, diagonal: Array, k: Any = 0, *, align: str = "LEFT_LEFT") -> Array:
    rows, columns = input.shape[-2:]
    is_used, row, column = _packing(rows, columns, k, align)
    expect_shape("diagonal", diagonal, input.shape[:-2] + is_used.shape)
    output = input.copy()
    output[..., row, column] = diagonal[..., is_used]
    return output


@family.spec("MatrixDiagPart", "MatrixDiagPartV3", samples=matrix_diagonals, compare=IDENTICAL)
def matrix_diag_part(
    input: Array, k: Any = 0, padding_value: Any = 0, *, align: str = "LEFT_LEFT"
) -> Array:
    rows, columns = input.shape[-2:]
    is_used, row, column = _packing(rows, columns, k, align)
    packed = np.full(input.shape[:-2] + is_used.shape, padding_value, input.dtype)
    packed[..., is_used] = input[..., row, column]
    return packed


@family.spec("MatrixDiag", samples=matrix_diagonals, compare=IDENTICAL)
def matrix_diag(diagonal: Array) -> Array:
    return set_diag(zeros(diagonal.shape + diagonal.shape[-1:], diagonal), diagonal)


@family.spec("MatrixDiagV3", samples=matrix_diagonals, compare=IDENTICAL)
def matrix_diag_v3(
    diagonal: Array, k: Array, num_rows: Array, num_cols: Array, padding_value: Array, *, align: str
) -> Array:
    low, high = np.ravel(k)[[0, -1]].tolist()
    batch = diagonal.shape[: -1 if low == high else -2]
    side = diagonal.shape[-1] + max(low, -high, 0)
    shape = (side, side) if num_rows < 0 else (num_rows.item(), num_cols.item())
    return set_diag(np.full(batch + shape, padding_value, diagonal.dtype), diagonal, k, align=align)
