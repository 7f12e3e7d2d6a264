"""A plain numpy model of the embedding engine. It shares no code with the emulator.

A lookup is a matrix, with a row for each cell of the output and a column for each id. Activations
are that matrix times the table, and so the table's gradient is its transpose times theirs.
Tables are described by dicts that are shaped like TensorFlow's TableDescriptor.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opdock import Array

Cell: TypeAlias = Sequence[tuple[int, float]]
"""The ids that are combined into one row of an output, each with its weight."""
Fields: TypeAlias = Mapping[str, Any]


def shard_ids(rows: int, shards: int, shard: int, *, mod: bool) -> Array:
    """The id of each row of a shard."""
    ids = np.arange(rows)
    return ids[ids % shards == shard] if mod else np.array_split(ids, shards)[shard]


def lookup_matrix(cells: Sequence[Cell], rows: int, combiner: str) -> Array:
    matrix = np.zeros((len(cells), rows))
    for line, cell in zip(matrix, cells, strict=True):
        weights = np.array([weight for _, weight in cell])
        divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": np.linalg.norm(weights)}[combiner]
        for row, weight in cell:
            line[row] += weight / divisor
    return matrix


class TableModel:
    """`slots[0]` is the table. Every occurrence of an id in a step is summed into one update."""

    def __init__(self, optimization: Fields, algorithm: str, slots: Sequence[Array]) -> None:
        self.slots = np.array(slots, np.float64)
        self._settings = optimization
        self._algorithm = algorithm

    def look_up(self, matrix: Array) -> Array:
        table = self.slots[0]
        if quantization := self._settings.get("simulated_quantization"):
            limits = quantization["clipping_limits"]
            levels = np.linspace(limits["lower"], limits["upper"], quantization["num_buckets"])
            table = levels[np.abs(table[..., None] - levels).argmin(-1)]
        return np.asarray(matrix @ table)

    def train(self, matrix: Array, gradient: Array, dynamic_rates: Sequence[float]) -> None:
        """`matrix` and `gradient` hold the cells of every feature on every core."""
        settings, p = self._settings, defaultdict(float, self._settings[self._algorithm])
        rate = settings["learning_rate"]
        lr = dynamic_rates[rate["dynamic"]["tag"]] if "dynamic" in rate else rate["constant"]
        decay = settings.get("weight_decay_factor", 0)
        if settings.get("multiply_weight_decay_factor_by_learning_rate"):
            decay *= lr
        for row, g in enumerate(matrix.T @ gradient):
            if matrix[:, row].any() or p["use_non_lazy_adam"]:
                state = self.slots[:, row]
                state[0] *= 1 - decay
                _STEPS[self._algorithm](p, lr, self._clip(g, "gradient_clipping_limits"), *state)
                state[0] = self._clip(state[0], "clipping_limits")

    def _clip(self, values: Array, field: str) -> Array:
        limits = self._settings.get(field, {})
        return np.asarray(values.clip(limits.get("lower", -np.inf), limits.get("upper", np.inf)))


# Each of these updates one row's slots in place.


def _sgd(p: Fields, lr: float, g: Array, w: Array) -> None:
    w -= lr * g


def _assign(p: Fields, lr: float, g: Array, w: Array) -> None:
    w[:] = g


def _momentum(p: Fields, lr: float, g: Array, w: Array, velocity: Array) -> None:
    velocity *= p["momentum"]
    velocity += g
    w -= lr * (g + velocity * p["momentum"]) if p["use_nesterov"] else lr * velocity


def _adagrad_momentum(
    p: Fields, lr: float, g: Array, w: Array, squares: Array, velocity: Array
) -> None:
    squares += g**2 if p["beta2"] == 1 else (1 - p["beta2"]) * (g**2 - squares)
    _momentum(p, lr, g / (squares + p["epsilon"]) ** (1 / p["exponent"]), w, velocity)


def _adam(p: Fields, lr: float, g: Array, w: Array, mean: Array, squares: Array) -> None:
    mean += (1 - p["beta1"]) * (g - mean)
    squares += (1 - p["beta2"]) * (g**2 - squares)
    add = np.hypot if p["use_sum_inside_sqrt"] else np.add
    w -= lr * mean / add(np.sqrt(squares), p["epsilon"])


def _ftrl(p: Fields, lr: float, g: Array, w: Array, squares: Array, linear: Array) -> None:
    unit = lr if p["multiply_linear_by_lr"] else 1
    before = squares ** -p["lr_power"] / lr
    squares += g**2
    after = squares ** -p["lr_power"] / lr
    z = linear / unit + g - (after - before) * w
    linear[:] = z * unit
    w[:] = (z.clip(-p["l1"], p["l1"]) - z) / (after + p["beta"] / lr + 2 * p["l2"])


def _rms_prop(
    p: Fields, lr: float, g: Array, w: Array, squares: Array, step: Array, mean: Array | None = None
) -> None:
    squares += (1 - p["rho"]) * (g**2 - squares)
    variance = squares
    if mean is not None:
        mean += (1 - p["rho"]) * (g - mean)
        variance = squares - mean**2
    step *= p["momentum"]
    step += lr * g / np.sqrt(variance + p["epsilon"])
    w -= step


def _adadelta(p: Fields, lr: float, g: Array, w: Array, squares: Array, steps: Array) -> None:
    squares += (1 - p["rho"]) * (g**2 - squares)
    step = g * np.sqrt((steps + p["epsilon"]) / (squares + p["epsilon"]))
    steps += (1 - p["rho"]) * (step**2 - steps)
    w -= lr * step


def _regularize(p: Fields, rate: Array, w: Array) -> None:
    w -= w.clip(-rate * p["l1"], rate * p["l1"])
    w /= 1 + rate * p["l2"]


def _adagrad(p: Fields, lr: float, g: Array, w: Array, squares: Array) -> None:
    """Plain Adagrad has neither l1 nor l2."""
    squares += g**2
    w -= lr * g / np.sqrt(squares)
    _regularize(p, lr / np.sqrt(squares), w)


def _yogi(p: Fields, lr: float, g: Array, w: Array, squares: Array, mean: Array) -> None:
    mean += (1 - p["beta1"]) * (g - mean)
    squares -= (1 - p["beta2"]) * g**2 * np.sign(squares - g**2)
    rate = lr / (np.sqrt(squares) + p["epsilon"])
    w -= rate * mean
    _regularize(p, rate, w)


def _frequency(p: Fields, now: float, g: Array, interval: Array, last_hit: Array) -> None:
    waited = now - last_hit
    share = np.where(waited < p["outlier_threshold"] * interval, p["tau"], 1)
    interval += share * (waited.clip(max=p["max_delta"]) - interval)
    last_hit[:] = now


_STEPS: dict[str, Any] = {
    "stochastic_gradient_descent": _sgd,
    "assign": _assign,
    "momentum": _momentum,
    "adagrad": _adagrad,
    "proximal_adagrad": _adagrad,
    "adagrad_momentum": _adagrad_momentum,
    "adam": _adam,
    "ftrl": _ftrl,
    "rms_prop": _rms_prop,
    "centered_rms_prop": _rms_prop,
    "adadelta": _adadelta,
    "proximal_yogi": _yogi,
    "frequency_estimator": _frequency,
}
