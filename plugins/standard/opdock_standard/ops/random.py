"""Random ops, which are judged by statistics at a fixed seed."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy

from opdock import Array, Check, Trial
from opdock.extend.testing import numbers
from opdock.testing import (
    EXACT,
    FINITE,
    WIDE,
    Draw,
    Random,
    Sample,
    Samples,
    assert_distributed,
    distributed,
)
from opdock_standard.arithmetic import limits_of
from opdock_standard.family import Family
from opdock_standard.indexing import limit_size

family = Family("Random")

PHILOX, THREEFRY, AUTO_SELECT = 1, 2, 3
ENOUGH_DRAWS = 3000
"""With this many, a distribution function that is off by 6% fails."""

# Distributions. Those of scipy.stats would take a second to import.


@dataclass(frozen=True)
class Distribution:
    low: float
    high: float
    cdf: Callable[[Array], Any]

    def support(self) -> tuple[float, float]:
        return self.low, self.high


def _truncated_normal_cdf(x: Array) -> Any:
    below = scipy.special.ndtr(-2)
    return (scipy.special.ndtr(x) - below) / (1 - 2 * below)


def _integers(low: int, high: int) -> Distribution:
    return Distribution(low, high - 1, lambda x: (x.astype(np.int64) - low + 1) / (high - low))


UNIT_INTERVAL = Distribution(0, 1, lambda x: x)
UNIFORM = distributed(lambda **_: UNIT_INTERVAL, open_above=True)
NORMAL = distributed(lambda **_: Distribution(-math.inf, math.inf, scipy.special.ndtr))
TRUNCATED_NORMAL = distributed(lambda **_: Distribution(-2, 2, _truncated_normal_cdf))
INTEGERS = distributed(lambda minval, maxval, **_: _integers(minval.item(), maxval.item()))

# Samples.


def _seeds(draw: Draw) -> Sample:
    return {"seed": draw.integer(1, 10**6), "seed2": draw.integer(1, 10**6)}


def _shape(draw: Draw) -> list[int]:
    """Every other one gets a further axis, so that each dtype has cases with enough draws."""
    shape = draw.shape(max_rank=5)
    limit_size(draw, shape, most=10**6)
    count = math.prod(shape)
    if draw.in_turn([False, True]) and 0 < count < ENOUGH_DRAWS:
        shape.append(ENOUGH_DRAWS // count + 1)
    return shape


def seeded_shapes(draw: Draw) -> Sample:
    """A shape of rank 0 to 6, and two seeds."""
    return {"shape": _shape(draw), **_seeds(draw)}


def shapes_and_seeds(draw: Draw) -> Sample:
    """A shape of rank 0 to 6, and a pair of seeds."""
    return {"shape": _shape(draw), "seed": draw.array("seed", [2], WIDE)}


def keyed_shapes(draw: Draw) -> Sample:
    """A shape of rank 0 to 6, a key, a counter and an algorithm."""
    algorithm = THREEFRY if draw.boolean(0.1) else draw.choice([PHILOX, AUTO_SELECT])
    if algorithm == THREEFRY:
        draw.optional("only XLA's kernels have the ThreeFry algorithm")
    key, counter = draw.array("key", [1], WIDE), draw.array("counter", [2], WIDE)
    return {"shape": _shape(draw), "key": key, "counter": counter, "alg": algorithm}


def with_bounds(generator: Samples) -> Samples:
    def samples(draw: Draw) -> Sample:
        lowest, highest = limits_of(draw.dtype_of("minval"))
        # TensorFlow documents a bias for wide ranges, unless their size is a power of two.
        width = draw.choice([10, 1, 2, 1000, (highest + 1) // 2])
        low = draw.choice([0, -3, 17, lowest + 1, highest - width])
        return {**generator(draw), "minval": low, "maxval": low + width}

    samples.__doc__ = f"{generator.__doc__} Narrow and wide ranges, also at the dtype's ends."
    return samples


def of_shape(shape: Array) -> Array:
    if shape.ndim != 1:
        raise ValueError("shape must be a vector")
    return np.zeros(shape)


def keyed(check: Callable[..., None]) -> Random:
    return Random(check, seeds=("key", "counter"), stateful=False)


family.add("RandomUniform", of_shape, seeded_shapes, Random(UNIFORM))
family.add("RandomStandardNormal", of_shape, seeded_shapes, Random(NORMAL))
family.add("TruncatedNormal", of_shape, seeded_shapes, Random(TRUNCATED_NORMAL))
family.add("RandomUniformInt", of_shape, with_bounds(seeded_shapes), Random(INTEGERS))
family.add("StatelessRandomUniformV2", of_shape, keyed_shapes, keyed(UNIFORM))
family.add("StatelessRandomNormalV2", of_shape, keyed_shapes, keyed(NORMAL))
family.add("StatelessTruncatedNormalV2", of_shape, keyed_shapes, keyed(TRUNCATED_NORMAL))
family.add("StatelessRandomUniformIntV2", of_shape, with_bounds(keyed_shapes), keyed(INTEGERS))
family.add(
    "StatelessRandomUniform",
    of_shape,
    shapes_and_seeds,
    Random(UNIFORM, seeds=("seed",), stateful=False),
)

# Classes and shuffles.


def logits_and_counts(draw: Draw) -> Sample:
    """A matrix of logits, in which -inf rules out some classes, and a number of samples."""
    batch, classes, count = draw.size(), draw.size(1), draw.size()
    if batch * count > 10**6 or batch * count * classes > 10**8:
        draw.reject("the output is too large")
    if draw.in_turn([False, True]) and 0 < batch * count < ENOUGH_DRAWS:
        count = ENOUGH_DRAWS // batch + 1
    logits = draw.array("logits", [batch, classes], FINITE)
    if draw.boolean(0.3):
        is_ruled_out = draw.rng.random(logits.shape) < 0.3
        is_ruled_out[:, draw.integer(0, classes - 1)] = False
        logits[is_ruled_out] = -np.inf
    return {"logits": logits, "num_samples": count, **_seeds(draw)}


def follows_the_logits(got: Array, expected: Array, *, logits: Array) -> None:
    """A random point in each drawn class's share of the unit interval is uniformly distributed."""
    if got.size == 0:
        return
    if got.min() < 0 or got.max() >= logits.shape[1]:
        raise AssertionError(f"the output holds a class that is not below {logits.shape[1]}")
    shares = scipy.special.softmax(logits, axis=1)
    share, end = (np.take_along_axis(a, got, axis=1) for a in (shares, shares.cumsum(axis=1)))
    if share.min() < 1e-20:
        raise AssertionError(f"the output holds a class of probability {share.min():.3g}")
    points = np.clip(end - share * np.random.default_rng(0).random(got.shape), 0, 1)
    assert_distributed("the output", points, UNIT_INTERVAL)


@family.spec("Multinomial", samples=logits_and_counts, compare=Random(follows_the_logits))
def multinomial(logits: Array, num_samples: Array) -> Array:
    batch, _ = logits.shape
    return np.zeros((batch, num_samples.item()), np.int64)


def to_shuffle(draw: Draw) -> Sample:
    """A tensor of rank 0 to 6, and two seeds."""
    shape = draw.shape()
    if draw.in_turn([False, True]) and 0 < math.prod(shape) < 50 and shape:
        shape[0] += 200
    return {"value": draw.array("value", shape, WIDE), **_seeds(draw)}


def is_shuffled(got: Array, expected: Array) -> None:
    """The rows are the input's, and their order is independent of their old order."""
    if got.size == 0:
        return
    rng = np.random.default_rng(0)
    count = len(got) if got.ndim else 1
    _, labels = np.unique(np.stack([expected, numbers.widen(got)]), return_inverse=True)
    rows = labels.reshape(2, count, -1)
    before, after = rows @ rng.integers(2**62, size=rows.shape[2])  # A hash of each row.
    if not np.array_equal(np.sort(before), np.sort(after)):
        raise AssertionError("the rows of the output are not those of the input")
    # Equal rows are matched at random, which keeps a uniform permutation uniform.
    sources = np.empty(count, np.int64)
    sources[np.lexsort([rng.random(count), after])] = np.lexsort([rng.random(count), before])
    for half in np.array_split(sources, 2):
        assert_distributed("the old positions of the rows", half, _integers(0, count))


family.add("RandomShuffle", lambda value: value, to_shuffle, Random(is_shuffled))

# The state of a counter-based generator.


def seed_pairs(draw: Draw) -> Sample:
    """A pair of seeds."""
    return {"seed": draw.array("seed", [2], WIDE)}


@family.spec(
    "StatelessRandomGetKeyCounter",
    samples=seed_pairs,
    compare=EXACT,
    unspecified="How a seed is scrambled. The check values.seeds asks that each seed has a key and "
    "counter of its own.",
)
def key_and_counter(seed: Array) -> tuple[Array, Array]:
    if seed.shape != (2,):
        raise ValueError("seed must have two elements")
    return np.ma.masked_all(1, np.uint64), np.ma.masked_all(2, np.uint64)


def each_seed_has_its_own_state(trial: Trial) -> None:
    def state(seed: tuple[int, int]) -> tuple[int, ...]:
        outputs = trial.builder.call(seed=np.array(seed, trial.dtype))
        return tuple(np.concatenate(outputs).tolist())

    values = [0, 1, 2, -1, 2**16, limits_of(trial.dtype)[1]]
    seen: dict[tuple[int, ...], tuple[int, int]] = {}
    for seed in itertools.product(values, values):
        found = state(seed)
        if state(seed) != found:
            raise AssertionError(f"the seed {seed} gave another key or counter in a second call")
        if seen.setdefault(found, seed) != seed:
            raise AssertionError(f"the seeds {seen[found]} and {seed} gave one key and counter")


family.checks.append(
    Check(
        "values.seeds",
        each_seed_has_its_own_state,
        ops=["StatelessRandomGetKeyCounter"],
        every_dtype=True,
    )
)


def skips(draw: Draw) -> Sample:
    """A Philox state, also one whose counter is about to carry, and a distance."""
    return {
        "resource": draw.array("resource", [3], WIDE),
        "alg": draw.choice([PHILOX, AUTO_SELECT]),
        "delta": draw.choice([1, 0, 1000, 2**24, 2**40]),
    }


def _counter(state: Array) -> int:
    low, high = state[:2].view(np.uint64).tolist()
    return int((high << 64) + low)


def has_another_step(got: Array, expected: Any) -> bool:
    """The counter may also advance by another step for each unit of delta, up to 65,536."""
    before, delta = expected.arguments.inputs["resource"], expected.arguments.inputs["delta"].item()
    if delta == 0 or not np.array_equal(got[2:], before[2:]):
        return False
    step, rest = divmod((_counter(got) - _counter(before)) % 2**128, delta)
    return bool(rest == 0 and 1 <= step <= 2**16)


@family.spec(
    "RngReadAndSkip",
    samples=skips,
    compare={"value": EXACT, "resource": replace(EXACT, also_right=has_another_step)},
)
def rng_read_and_skip(resource: Array, delta: Array) -> Array:
    """TensorFlow's kernels take a step of 256, which the op leaves to the implementation."""
    before = resource[:3].copy()
    high, low = divmod((_counter(before) + 256 * delta.item()) % 2**128, 2**64)
    resource[:2] = np.array([low, high], np.uint64).view(np.int64)
    return before
