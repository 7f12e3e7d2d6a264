"""The block LSTM and GRU ops in numpy, one step at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import Array

Arrays = tuple[Array, ...]


def lstm_block_cell(
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    w: Array,
    wci: Array,
    wcf: Array,
    wco: Array,
    b: Array,
    *,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
    order: str = "icfo",
) -> Arrays:
    blocks, units = np.concatenate([x, h_prev], axis=1) @ w + b, h_prev.shape[1]
    z = {gate: blocks[:, at * units : (at + 1) * units] for at, gate in enumerate(order)}
    peep = _peephole_product(use_peephole)
    i = _sigmoid(z["i"] + peep(wci, cs_prev))
    f = _sigmoid(z["f"] + peep(wcf, cs_prev) + forget_bias)
    ci = np.tanh(z["c"])
    cs = i * ci + f * cs_prev
    if cell_clip > 0:
        cs = np.clip(cs, -cell_clip, cell_clip)
    o = _sigmoid(z["o"] + peep(wco, cs))
    co = np.tanh(cs)
    return i, cs, f, o, ci, co, o * co


def lstm_block_cell_grad(*, use_peephole: bool, order: str = "icfo", **tensors: Array) -> Arrays:
    i, cs, f, o, ci, co = (tensors[name] for name in ("i", "cs", "f", "o", "ci", "co"))
    cs_prev, h_grad = tensors["cs_prev"], tensors["h_grad"]
    wci, wcf, wco = (tensors[name] for name in ("wci", "wcf", "wco"))
    peep = _peephole_product(use_peephole)
    dz = {"o": h_grad * co * o * (1 - o)}
    d_cs = tensors["cs_grad"] + h_grad * o * (1 - co**2) + peep(wco, dz["o"])
    dz["i"] = d_cs * ci * i * (1 - i)
    dz["f"] = d_cs * cs_prev * f * (1 - f)
    dz["c"] = d_cs * i * (1 - ci**2)
    seen = {"i": cs_prev, "f": cs_prev, "o": cs}
    return (
        d_cs * f + peep(wci, dz["i"]) + peep(wcf, dz["f"]),
        np.hstack([dz[gate] for gate in order]),
        *(peep(dz[gate], state).sum(axis=0) for gate, state in seen.items()),
    )


def block_lstm(seq_len_max: Array, x: Array, cs_prev: Array, h_prev: Array, **rest: Any) -> Arrays:
    outputs = np.zeros((7, len(x), *h_prev.shape))
    for t in range(seq_len_max):
        outputs[:, t] = lstm_block_cell(x[t], cs_prev, h_prev, **rest)
        cs_prev, h_prev = outputs[1, t], outputs[6, t]
    undefined = np.zeros(outputs.shape[1:], bool)
    undefined[int(seq_len_max) :] = True
    i, f, o, ci, co = (np.ma.masked_array(outputs[k], undefined) for k in (0, 2, 3, 4, 5))
    return i, outputs[1], f, o, ci, co, outputs[6]


def block_lstm_v2(**arguments: Any) -> Arrays:
    return block_lstm(**arguments, forget_bias=0.0, order="ifco")


def block_lstm_grad(*, use_peephole: bool, order: str = "icfo", **tensors: Array) -> Arrays:
    x, w = tensors["x"], tensors["w"]
    cs_before = np.concatenate([tensors["cs_prev"][None], tensors["cs"]])
    h_before = np.concatenate([tensors["h_prev"][None], tensors["h"]])
    d_x, d_w, d_b = np.zeros_like(x), np.zeros_like(w), np.zeros_like(tensors["b"])
    d_cs, d_h = np.zeros_like(cs_before[0]), np.zeros_like(h_before[0])
    d_peepholes = np.zeros((3, len(tensors["wci"])))
    for t in reversed(range(tensors["seq_len_max"])):
        d_cs, dz, *d_peepholes_now = lstm_block_cell_grad(
            use_peephole=use_peephole,
            order=order,
            cs_prev=cs_before[t],
            cs_grad=tensors["cs_grad"][t] + d_cs,
            h_grad=tensors["h_grad"][t] + d_h,
            **{name: tensors[name] for name in ("wci", "wcf", "wco")},
            **{name: tensors[name][t] for name in ("i", "cs", "f", "o", "ci", "co")},
        )
        d_x[t], d_h = np.hsplit(dz @ w.T, [x.shape[2]])
        d_w += np.hstack([x[t], h_before[t]]).T @ dz
        d_b += dz.sum(axis=0)
        d_peepholes += d_peepholes_now
    return d_x, d_cs, d_h, d_w, *d_peepholes, d_b


def block_lstm_grad_v2(**arguments: Any) -> Arrays:
    return block_lstm_grad(**arguments, order="ifco")


def gru_block_cell(
    x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array
) -> Arrays:
    r, u = np.hsplit(_sigmoid(np.hstack([x, h_prev]) @ w_ru + b_ru), 2)
    c = np.tanh(np.hstack([x, r * h_prev]) @ w_c + b_c)
    return r, u, c, u * h_prev + (1 - u) * c


def gru_block_cell_grad(
    x: Array,
    h_prev: Array,
    w_ru: Array,
    w_c: Array,
    r: Array,
    u: Array,
    c: Array,
    d_h: Array,
    **_: Array,
) -> Arrays:
    d_c_bar = d_h * (1 - u) * (1 - c**2)
    d_x_by_c, d_reset_h = np.hsplit(d_c_bar @ w_c.T, [x.shape[1]])
    d_gates = np.hstack([d_reset_h * h_prev * r * (1 - r), d_h * (h_prev - c) * u * (1 - u)])
    d_x_by_gates, d_h_by_gates = np.hsplit(d_gates @ w_ru.T, [x.shape[1]])
    return d_x_by_gates + d_x_by_c, d_h_by_gates + d_reset_h * r + d_h * u, d_c_bar, d_gates


def _peephole_product(use_peephole: bool) -> Callable[[Array, Array], Array]:
    """Without peepholes a term is absent: zero, even where a factor is not finite."""
    return np.multiply if use_peephole else lambda _, state: np.zeros_like(state)


def _sigmoid(z: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-z)))
