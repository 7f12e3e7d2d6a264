"""Linear solves and decompositions. Decompositions are judged by their properties."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from opdock import Array, Check, Trial, UnsupportedError
from opdock.extend.testing import numbers
from opdock.testing import FINITE, Comparison, Draw, Sample, Ulps, assert_close, epsilon
from opdock_standard.family import DIFFERENTIATED, Family
from opdock_standard.indexing import expect_shape, limit_size
from opdock_standard.ops.matrices import adjoint_of

family = Family("Matrices")

MAX_SIDE = 130
MAX_BATCH = 1025
MAX_ELEMENTS = 2**18
VECTORS = "The sign or phase of each vector, and the basis where values repeat."


def _relative_error(dtype: Any, side: int) -> float:
    """The error of a stable method, which grows with the side. 16 bits need a wider accumulator."""
    ulps = 16 if epsilon(dtype) > 1e-4 else 32 + 6 * side
    return ulps * epsilon(dtype)


class Solves(Comparison):
    """For a solution of a system whose condition number is small, as those of the samples are."""

    def allowed_error(self, expected: Any) -> Array:
        sizes = np.abs(expected.values)
        if sizes.ndim == len(expected.input_shapes[0]) - 2:  # A determinant for each matrix.
            typical = sizes
        else:
            typical = np.sqrt(np.square(sizes).sum((-2, -1), keepdims=True))
            typical /= math.sqrt(math.prod(sizes.shape[-2:]) or 1)
        side = expected.input_shapes[0][-1]
        return np.asarray(_relative_error(expected.dtype, side) * np.fmax(sizes, typical))

    def __str__(self) -> str:
        return "Within 32 ULPs of each matrix's typical element, and 6 more for each row."


SOLVES = Solves()


def _side(draw: Draw) -> int:
    """Ordinary cases are smaller: a gradient's tolerance does not grow with the matrix."""
    if draw.values != "ordinary":
        return draw.size(largest=MAX_SIDE)
    return draw.size(largest=17 if draw.schema.name == "MatrixDeterminant" else 33)


def _batch(draw: Draw) -> list[int]:
    return [draw.size(largest=MAX_BATCH) for _ in range(draw.rank(0, 2))]


def _gaussian(draw: Draw, shape: Sequence[int]) -> Array:
    limit_size(draw, shape, most=MAX_ELEMENTS)
    real = draw.rng.normal(size=shape)
    return real + 1j * draw.rng.normal(size=shape) if "complex" in draw.dtype else real


def _unitary(draw: Draw, shape: Sequence[int]) -> Array:
    """Random unitary matrices. In a case with ties they are permutations, which need pivoting."""
    gaussian = _gaussian(draw, shape)
    if draw.values == "ties":
        return np.asarray(np.eye(shape[-1])[gaussian.real.sum(axis=-1).argsort()])
    return np.linalg.qr(gaussian).Q


def _well_conditioned(draw: Draw, batch: list[int], side: int, is_positive: bool = False) -> Array:
    """Square matrices with singular values from 1/2 to 2."""
    left = _unitary(draw, [*batch, side, side])
    right = adjoint_of(left) if is_positive else _unitary(draw, left.shape)
    return np.asarray(left * np.exp2(draw.rng.uniform(-1, 1, [*batch, 1, side])) @ right)


def _scale(draw: Draw) -> float:
    factor = 8.0 if draw.dtype == "float16" else 2.0**20
    return {"tiny": 1 / factor, "large": factor}.get(draw.values, 1.0)


def _hermitian_part(matrices: Array) -> Array:
    return np.asarray((matrices + adjoint_of(matrices)) / 2)


def _from_lower_triangle(matrices: Array) -> Array:
    """The Hermitian matrices that have this lower triangle."""
    return np.asarray(np.tril(matrices) + adjoint_of(np.tril(matrices, -1)))


# Inverses and solves.


def invertible_matrices(draw: Draw) -> Sample:
    """Batches of well-conditioned matrices of up to 130 rows, some with zeros on the diagonal."""
    batch, side = _batch(draw), _side(draw)
    matrices = _well_conditioned(draw, batch, side)
    if draw.schema.name != "MatrixDeterminant":  # Its result would leave the dtype's range.
        matrices *= _scale(draw)
    if "rhs" not in draw.inputs:
        return {"input": matrices}
    return {"matrix": matrices, "rhs": draw.array("rhs", [*batch, side, draw.size()], FINITE)}


family.add("MatrixDeterminant", lambda input: np.linalg.det(input), invertible_matrices, SOLVES)


def regular_and_singular_matrices(draw: Draw) -> Sample:
    """Batches of well-conditioned matrices of up to 130 rows, and some with a row of zeros."""
    matrices = invertible_matrices(draw)["input"]
    if draw.values == "extreme":
        matrices *= draw.rng.random([*matrices.shape[:-1], 1]) * matrices.shape[-1] > 0.5
    return {"input": matrices}


@family.spec(
    "LogMatrixDeterminant",
    samples=regular_and_singular_matrices,
    # Each pivot adds its relative error to both results.
    compare=Ulps(16, scale=lambda input: input.shape[-1]),
)
def log_determinant(input: Array) -> Any:
    return tuple(np.linalg.slogdet(input))


@family.spec("MatrixInverse", samples=invertible_matrices, compare=SOLVES)
def inverse(input: Array, *, adjoint: bool) -> Array:
    return np.linalg.inv(adjoint_of(input) if adjoint else input)


@family.spec("MatrixSolve", samples=invertible_matrices, compare=SOLVES)
def solve(matrix: Array, rhs: Array, *, adjoint: bool) -> Array:
    expect_shape("rhs", rhs, matrix.shape[:-1] + rhs.shape[-1:])
    return np.linalg.solve(adjoint_of(matrix) if adjoint else matrix, rhs)


def triangular_systems(draw: Draw) -> Sample:
    """Batches that broadcast, of matrices with a dominant diagonal and both triangles filled."""
    batches, side = draw.broadcast_shapes(2, max_rank=2), _side(draw)
    noise = _gaussian(draw, [*batches[0], side, side])
    dominant = np.eye(side) * noise / np.abs(noise) * (1 + np.abs(noise) / 4)
    matrix = (dominant + (1 - np.eye(side)) * noise / max(side, 2)) * _scale(draw)
    columns = draw.size()
    limit_size(draw, [*np.broadcast_shapes(*batches), side, columns])
    return {"matrix": matrix, "rhs": draw.array("rhs", [*batches[1], side, columns], FINITE)}


@family.spec("MatrixTriangularSolve", samples=triangular_systems, compare=SOLVES)
def triangular_solve(matrix: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Array:
    triangle = np.tril(matrix) if lower else np.triu(matrix)
    return np.linalg.solve(adjoint_of(triangle) if adjoint else triangle, rhs)


# Decompositions.


def _with_separate_values(draw: Draw, shape: list[int], is_hermitian: bool = False) -> Array:
    """Matrices whose eigenvalues or singular values lie apart, as their gradients need."""
    *batch, rows, columns = shape
    count = min(rows, columns)
    left = _unitary(draw, [*batch, rows, rows])[..., :count]
    right = left if is_hermitian else _unitary(draw, [*batch, columns, columns])[..., :count]
    steps = (np.arange(count) + draw.rng.uniform(0.3, 0.7, [*batch, 1, count])) / max(count, 1)
    return np.asarray(left * (5 * steps - 2 if is_hermitian else 3 * steps) @ adjoint_of(right))


def hermitian_matrices(draw: Draw) -> Sample:
    """Batches of Hermitian matrices of up to 130 rows, some given by their lower triangle alone."""
    batch, side = _batch(draw), _side(draw)
    if draw.schema.name == "Cholesky":
        matrices = _well_conditioned(draw, batch, side, is_positive=True) * _scale(draw)
    elif draw.values == "ordinary":
        matrices = _with_separate_values(draw, [*batch, side, side], is_hermitian=True)
    else:
        limit_size(draw, [*batch, side, side], most=MAX_ELEMENTS)
        matrices = draw.array("input", [*batch, side, side], FINITE)
    matrices = _hermitian_part(matrices)
    # Cholesky's derivatives are those at a whole Hermitian matrix.
    return {"input": matrices if draw.values in DIFFERENTIATED else np.tril(matrices)}


def any_matrices(draw: Draw) -> Sample:
    """Batches of tall, square and wide matrices of up to 130 rows, some of them singular."""
    shape = [*_batch(draw), _side(draw), _side(draw)]
    if draw.boolean(0.25):
        shape[-1] = shape[-2]
    limit_size(draw, [*shape[:-2], max(shape[-2:]) ** 2], most=MAX_ELEMENTS)
    if draw.values == "ordinary":
        return {"input": _with_separate_values(draw, shape)}
    matrices = draw.array("input", shape, FINITE)
    if draw.values == "ties":
        matrices[..., -1:] = matrices[..., :1]
    return {"input": matrices}


def _tolerance(dtype: Any, matrices: Array) -> float:
    """The relative error of a stable decomposition, in the norm of a matrix."""
    return _relative_error(dtype, max(matrices.shape[-2:]))


def _assert_reproduces(name: str, product: Array, input: Array, dtype: Any) -> None:
    side = min(input.shape[-2:]) or 1
    norms = np.linalg.norm(input, axis=(-2, -1), keepdims=True) / math.sqrt(side)
    assert_close(name, product, input, _tolerance(dtype, input) * norms)


def _assert_orthonormal(name: str, vectors: Array) -> None:
    products = adjoint_of(numbers.widen(vectors)) @ numbers.widen(vectors)
    identity = np.broadcast_to(np.eye(vectors.shape[-1]), products.shape)
    assert_close(f"{name}^H {name}", products, identity, _tolerance(vectors.dtype, vectors))


def _assert_spectrum(name: str, got: Array, expected: Array, input: Array) -> None:
    largest = np.abs(expected).max(axis=-1, keepdims=True, initial=0)
    assert_close(name, got, expected, _tolerance(got.dtype, input) * largest)


def is_cholesky_factor(got: Array, _: Array, input: Array) -> None:
    """Close to the one lower triangular factor with a positive diagonal, and zero above it."""
    factor = np.linalg.cholesky(_from_lower_triangle(input))
    largest = np.abs(factor).max(axis=(-2, -1), keepdims=True, initial=0)
    is_lower = np.tri(input.shape[-1])
    assert_close("output", got, factor, _tolerance(got.dtype, input) * largest * is_lower)


@family.spec("Cholesky", samples=hermitian_matrices, compare=is_cholesky_factor)
def cholesky(input: Array) -> Array:
    # The op reads the lower triangle, as its comparison does. Gradients are judged by this
    # reference, and TensorFlow's is that of the Hermitian part.
    return np.linalg.cholesky(_hermitian_part(input))


def is_lu(got: Any, _: Any, input: Array) -> None:
    """p is a permutation, and the product of the two triangles is the input's rows in its order."""
    side, packed = input.shape[-1], numbers.widen(got.lu)
    assert_close("the sorted p", np.sort(got.p), np.broadcast_to(np.arange(side), got.p.shape))
    product = (np.tril(packed, -1) + np.eye(side)) @ np.triu(packed)
    reordered = np.take_along_axis(input, got.p[..., None], -2)
    _assert_reproduces("l u", product, reordered, got.lu.dtype)


@family.spec("Lu", samples=invertible_matrices, compare=is_lu, unspecified="The choice of pivots.")
def lu(input: Array) -> tuple[Array, Array]:
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise ValueError("the matrices must be square")
    if not input.size:
        return input, np.zeros(input.shape[:-1], int)
    permutation, lower, upper = scipy.linalg.lu(input)
    return np.tril(lower, -1) + upper, permutation.real.argmax(axis=-2)


def is_qr(got: Any, _: Any, input: Array) -> None:
    """q has orthonormal columns, r is upper triangular, and their product is the input."""
    _assert_orthonormal("q", got.q)
    assert_close("r", got.r, np.triu(numbers.widen(got.r)))
    _assert_reproduces("q r", numbers.widen(got.q) @ numbers.widen(got.r), input, got.q.dtype)


@family.spec("Qr", samples=any_matrices, compare=is_qr, differentiable=False, unspecified=VECTORS)
def qr(input: Array, *, full_matrices: bool) -> Any:
    return tuple(np.linalg.qr(input, "complete" if full_matrices else "reduced"))


def is_eigendecomposition(got: Any, expected: Any, input: Array, *, compute_v: bool) -> None:
    """e has the eigenvalues in ascending order. v is unitary, and v diag(e) v^H is the input."""
    matrices = _from_lower_triangle(input)
    _assert_spectrum("e", got.e, expected.e, input)
    if compute_v:
        _assert_orthonormal("v", got.v)
        v = numbers.widen(got.v)
        product = v * numbers.widen(got.e)[..., None, :] @ adjoint_of(v)
        _assert_reproduces("v diag(e) v^H", product, matrices, got.v.dtype)


@family.spec(
    "SelfAdjointEigV2",
    samples=hermitian_matrices,
    compare=is_eigendecomposition,
    without_gradient=("v",),
    unspecified=VECTORS,
)
def self_adjoint_eig(input: Array, *, compute_v: bool) -> tuple[Array, Array | None]:
    values, vectors = np.linalg.eigh(input)
    return values, vectors if compute_v else None


def is_svd(got: Any, expected: Any, input: Array, *, compute_uv: bool) -> None:
    """s has the singular values, largest first. u and v are orthonormal, and give the input."""
    _assert_spectrum("s", got.s, expected.s, input)
    if compute_uv:
        _assert_orthonormal("u", got.u)
        _assert_orthonormal("v", got.v)
        u, v = (numbers.widen(vectors)[..., : got.s.shape[-1]] for vectors in (got.u, got.v))
        product = u * numbers.widen(got.s)[..., None, :] @ adjoint_of(v)
        _assert_reproduces("u diag(s) v^H", product, input, got.u.dtype)


@family.spec(
    "Svd", samples=any_matrices, compare=is_svd, without_gradient=("u", "v"), unspecified=VECTORS
)
def svd(input: Array, *, compute_uv: bool, full_matrices: bool) -> tuple[Any, ...]:
    if not compute_uv:
        return np.linalg.svd(input, compute_uv=False), None, None
    u, s, v_adjoint = np.linalg.svd(input, full_matrices)
    return s, u, adjoint_of(v_adjoint)


# The vectors of a decomposition have no one right gradient, but the product of its factors does.


def judge_factor_gradients(trial: Trial) -> None:
    """Multiplying the factors gives the input again, so a gradient must pass through unchanged."""
    import tensorflow as tf  # Deferred: listing ops must not load it.

    op = trial.kernel.op_name
    if epsilon(trial.dtype) > 1e-4:
        raise UnsupportedError(f"TensorFlow has no gradient of {op} in {trial.dtype}")

    def gaussian(*shape: int) -> Array:
        real, imaginary = trial.rng.normal(size=(2, 2, *shape))
        return np.asarray(real + 1j * imaginary if "complex" in trial.dtype else real)

    for shape in [(4, 4)] if op == "SelfAdjointEigV2" else [(4, 4), (5, 3), (3, 5)]:
        # Nearly diagonal, with values that lie apart, so that the factors are well-conditioned.
        matrices = np.eye(*shape) * np.arange(1, shape[1] + 1) + gaussian(*shape) / 10
        upstream = gaussian(*shape)
        source = tf.constant(matrices.astype(trial.dtype))
        with tf.GradientTape() as tape:
            tape.watch(source)
            factors = trial.builder.call(input=source)
            if op == "Qr":
                product = factors.q @ factors.r
            else:
                values = tf.cast(tf.math.real(factors[0]), trial.dtype)
                product = tf.matmul(factors[1] * values[:, None], factors[-1], adjoint_b=True)
        got = tape.gradient(product, source, tf.constant(upstream.astype(trial.dtype)))
        if op == "SelfAdjointEigV2":  # An element below the diagonal stands for two.
            upstream = np.tril(_hermitian_part(upstream)) * (2 - np.eye(*shape))
        name = "the gradient of input through the product of the factors"
        assert_close(name, got.numpy(), upstream, 1000 * epsilon(trial.dtype))


family.checks.append(
    Check(
        "gradients.factors",
        judge_factor_gradients,
        ops=["Qr", "SelfAdjointEigV2", "Svd"],
        every_dtype=True,
    )
)
