"""cuDNN's LSTM and GRU cells, one step of one sequence at a time."""

from typing import NamedTuple

from opdock import Array
from opdock.fused import LANES, jit, load, sigmoid, splat, store, tanh

LSTM_VALUES, GRU_VALUES = 5, 4
"""How many vectors a step keeps for the backward pass: c, i, f, g and o, or r, z, n and v_n."""


class Forward(NamedTuple):
    """The arrays that one direction of one layer writes."""

    is_lstm: bool
    direction: int
    output: Array
    """[positions, directions, units]"""
    c: Array
    """[batch, units]: the LSTM's cell state."""
    kept: Array
    """[positions, values, units], or empty if no backward pass follows."""


class Backward(NamedTuple):
    """The arrays that the backward pass of one direction of one layer works with."""

    is_lstm: bool
    direction: int
    output: Array
    output_gradient: Array
    kept: Array
    initial_h: Array
    initial_c: Array
    dc: Array
    """[batch, units]: goes from the final cell state's gradient to the initial one's."""


@jit
def step(cell: Forward, u: Array, v: Array, h: Array, sequence: int, position: int) -> None:
    if cell.is_lstm:
        _lstm(cell, u, v, h, sequence, position)
    else:
        _gru(cell, u, v, h, position)


@jit
def step_back(
    cell: Backward, dh: Array, du: Array, dv: Array, sequence: int, position: int, previous: int
) -> None:
    upstream, kept = cell.output_gradient[position, cell.direction], cell.kept[position]
    if cell.is_lstm:
        c_before = cell.initial_c[sequence] if previous < 0 else cell.kept[previous, 0]
        _lstm_back(upstream, kept, c_before, dh, cell.dc[sequence], du)
    else:
        h_before = (
            cell.initial_h[sequence] if previous < 0 else cell.output[previous, cell.direction]
        )
        _gru_back(upstream, kept, h_before, dh, du, dv)


@jit
def _lstm(cell: Forward, u: Array, v: Array, h: Array, sequence: int, position: int) -> None:
    for unit in range(0, len(h), LANES):
        i = sigmoid(load(u, 0, unit) + load(v, 0, unit))
        f = sigmoid(load(u, 1, unit) + load(v, 1, unit))
        g = tanh(load(u, 2, unit) + load(v, 2, unit))
        o = sigmoid(load(u, 3, unit) + load(v, 3, unit))
        c = f * load(cell.c, sequence, unit) + i * g
        new_h = o * tanh(c)

        store(c, cell.c, sequence, unit)
        store(new_h, h, unit)
        store(new_h, cell.output, position, cell.direction, unit)
        if cell.kept.size:
            for index, value in enumerate((c, i, f, g, o)):
                store(value, cell.kept, position, index, unit)


@jit
def _lstm_back(
    upstream: Array, kept: Array, c_before: Array, dh: Array, dc: Array, du: Array
) -> None:
    for unit in range(0, len(dh), LANES):
        squashed = tanh(load(kept, 0, unit))
        i, f = load(kept, 1, unit), load(kept, 2, unit)
        g, o = load(kept, 3, unit), load(kept, 4, unit)
        d_h = load(dh, unit) + load(upstream, unit)
        d_c = load(dc, unit) + d_h * o * (1 - squashed * squashed)

        store(d_c * g * i * (1 - i), du, 0, unit)
        store(d_c * load(c_before, unit) * f * (1 - f), du, 1, unit)
        store(d_c * i * (1 - g * g), du, 2, unit)
        store(d_h * squashed * o * (1 - o), du, 3, unit)
        store(d_c * f, dc, unit)
        store(splat(0), dh, unit)


@jit
def _gru(cell: Forward, u: Array, v: Array, h: Array, position: int) -> None:
    for unit in range(0, len(h), LANES):
        r = sigmoid(load(u, 0, unit) + load(v, 0, unit))
        z = sigmoid(load(u, 1, unit) + load(v, 1, unit))
        v_n = load(v, 2, unit)
        n = tanh(load(u, 2, unit) + r * v_n)
        new_h = (1 - z) * n + z * load(h, unit)

        store(new_h, h, unit)
        store(new_h, cell.output, position, cell.direction, unit)
        if cell.kept.size:
            for index, value in enumerate((r, z, n, v_n)):
                store(value, cell.kept, position, index, unit)


@jit
def _gru_back(
    upstream: Array, kept: Array, h_before: Array, dh: Array, du: Array, dv: Array
) -> None:
    for unit in range(0, len(dh), LANES):
        r, z = load(kept, 0, unit), load(kept, 1, unit)
        n, v_n = load(kept, 2, unit), load(kept, 3, unit)
        d_h = load(dh, unit) + load(upstream, unit)
        d_n = d_h * (1 - z) * (1 - n * n)
        d_z = d_h * (load(h_before, unit) - n) * z * (1 - z)
        d_r = d_n * v_n * r * (1 - r)

        for gate, gradient in enumerate((d_r, d_z, d_n)):
            store(gradient, du, gate, unit)
        for gate, gradient in enumerate((d_r, d_z, d_n * r)):
            store(gradient, dv, gate, unit)
        store(d_h * z, dh, unit)
