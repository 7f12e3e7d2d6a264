"""The declarations of the block LSTM and GRU ops."""

from typing import Annotated

from pydantic import FiniteFloat

from opdock import (
    Attr,
    Build,
    Call,
    DType,
    Edges,
    Invocation,
    Op,
    Sampled,
    Shape,
    Tensor,
    TensorLike,
    Tensors,
    Within,
)

_INPUT = Shape("batch, features")
_STATE = Shape("batch, units")
_INPUTS = Shape("time, batch, features")
_STATES = Shape("time, batch, units")
_PER_UNIT = Shape("units")
_KERNEL = Shape("features + units, 4 * units")
_BIAS = Shape("4 * units")
_SIGMOID = Sampled(0.05, 0.95)
_TANH = Sampled(-0.9, 0.95)
# Wide enough to reach the default clamp of 3.
_CELL = Sampled(-4.5, 5.0)

_Length = Annotated[TensorLike, Shape(""), DType("int64"), Within(0, "time"), "Steps to run."]
_Cell = Annotated[TensorLike, _STATE, _CELL, "The cell state before the first step."]
_Hidden = Annotated[TensorLike, _STATE, "The output before the first step."]
_Weights = Annotated[TensorLike, _KERNEL, "The rows for x, then those for h_prev."]
_Peephole = Annotated[TensorLike, _PER_UNIT, "Checked even without use_peephole."]

_FORGET_BIAS = "Added to the forget gate before its sigmoid."
_CELL_CLIP = "The cell state is clamped to this size. Zero or less turns the clamp off."
_USE_PEEPHOLE = "Whether the gates see the cell state, through wci, wcf and wco."


def _has_units(call: Invocation) -> None:
    """A cell has at least one unit."""
    units = call.sizes["units"]
    call.require(units >= 1, "h_prev has {} units, expected at least 1", units)


class _Recurrent(Op, rules=[_has_units]):
    pass


class _CellInputs(Tensors):
    x: Annotated[TensorLike, _INPUT]
    cs_prev: _Cell
    h_prev: _Hidden
    w: _Weights
    wci: _Peephole
    wcf: _Peephole
    wco: _Peephole
    b: Annotated[TensorLike, _BIAS]


class LSTMBlockCell(_Recurrent):
    """One LSTM step. The columns of w and b are in the order i, c, f, o.

    z  = [x, h_prev] @ w + b
    i  = sigmoid(z_i + wci * cs_prev)
    f  = sigmoid(z_f + wcf * cs_prev + forget_bias)
    ci = tanh(z_c)
    cs = clamp(i * ci + f * cs_prev, cell_clip)
    o  = sigmoid(z_o + wco * cs)
    co = tanh(cs)
    h  = o * co
    """

    forget_bias: Attr[FiniteFloat] = Attr(1.0, _FORGET_BIAS, samples=(0.0, -0.75))
    cell_clip: Attr[float] = Attr(3.0, _CELL_CLIP, samples=(0.5, 0.0, -1.0))
    use_peephole: Attr[bool] = Attr(False, _USE_PEEPHOLE)

    class Outputs(Tensors):
        i: Annotated[Tensor, _STATE, "The input gate."]
        cs: Annotated[Tensor, _STATE, "The cell state."]
        f: Annotated[Tensor, _STATE, "The forget gate."]
        o: Annotated[Tensor, _STATE, "The output gate."]
        ci: Annotated[Tensor, _STATE, "The cell's input."]
        co: Annotated[Tensor, _STATE, "The cell state after tanh."]
        h: Annotated[Tensor, _STATE, "The output."]

    class Inst(_CellInputs, Outputs, Edges): ...

    call = Call(_CellInputs, Outputs)
    build = Build(_CellInputs, Inst)


class LSTMBlockCellGrad(_Recurrent):
    """One backward LSTM step. As in TensorFlow, it takes the clamp for the identity.

    dz_o = h_grad * co * o * (1 - o)
    d    = cs_grad + h_grad * o * (1 - co^2) + wco * dz_o
    dz_i = d * ci * i * (1 - i)
    dz_f = d * cs_prev * f * (1 - f)
    dz_c = d * i * (1 - ci^2)
    cs_prev_grad = d * f + wci * dz_i + wcf * dz_f
    dicfo = [dz_i, dz_c, dz_f, dz_o]
    """

    use_peephole: Attr[bool] = Attr(..., _USE_PEEPHOLE)

    class Inputs(_CellInputs):
        i: Annotated[TensorLike, _STATE, _SIGMOID]
        cs: Annotated[TensorLike, _STATE]
        f: Annotated[TensorLike, _STATE, _SIGMOID]
        o: Annotated[TensorLike, _STATE, _SIGMOID]
        ci: Annotated[TensorLike, _STATE, _TANH]
        co: Annotated[TensorLike, _STATE, _TANH]
        cs_grad: Annotated[TensorLike, _STATE]
        h_grad: Annotated[TensorLike, _STATE]

    class Outputs(Tensors):
        cs_prev_grad: Annotated[Tensor, _STATE]
        dicfo: Annotated[Tensor, Shape("batch, 4 * units"), "The gradient of z."]
        wci_grad: Annotated[Tensor, _PER_UNIT]
        wcf_grad: Annotated[Tensor, _PER_UNIT]
        wco_grad: Annotated[Tensor, _PER_UNIT]

    class Inst(Inputs, Outputs, Edges): ...

    call = Call(Inputs, Outputs)
    build = Build(Inputs, Inst)


class _SequenceInputs(Tensors):
    seq_len_max: _Length
    x: Annotated[TensorLike, _INPUTS]
    cs_prev: _Cell
    h_prev: _Hidden
    w: _Weights
    wci: _Peephole
    wcf: _Peephole
    wco: _Peephole
    b: Annotated[TensorLike, _BIAS]


class _Sequence(_Recurrent):
    use_peephole: Attr[bool] = Attr(False, _USE_PEEPHOLE)

    class Outputs(Tensors):
        i: Annotated[Tensor, _STATES, "The input gate."]
        cs: Annotated[Tensor, _STATES, "The cell state."]
        f: Annotated[Tensor, _STATES, "The forget gate."]
        o: Annotated[Tensor, _STATES, "The output gate."]
        ci: Annotated[Tensor, _STATES, "The cell's input."]
        co: Annotated[Tensor, _STATES, "The cell state after tanh."]
        h: Annotated[Tensor, _STATES, "The output."]

    class Inst(_SequenceInputs, Outputs, Edges): ...

    call = Call(_SequenceInputs, Outputs)
    build = Build(_SequenceInputs, Inst)


class BlockLSTM(_Sequence):
    """LSTMBlockCell over `seq_len_max` steps. The columns are in the order i, c, f, o.

    From that step on cs and h are zero, and the other outputs are undefined.
    """

    forget_bias = LSTMBlockCell.forget_bias
    cell_clip = LSTMBlockCell.cell_clip


class BlockLSTMV2(_Sequence):
    """BlockLSTM with the columns in the order i, f, c, o, no forget bias, and no default clamp."""

    cell_clip: Attr[float] = Attr(0.0, _CELL_CLIP, samples=(0.5, 3.0, -1.0))


class _SequenceGrad(_Recurrent):
    use_peephole: Attr[bool] = Attr(..., _USE_PEEPHOLE)

    class Inputs(_SequenceInputs):
        i: Annotated[TensorLike, _STATES, _SIGMOID]
        cs: Annotated[TensorLike, _STATES]
        f: Annotated[TensorLike, _STATES, _SIGMOID]
        o: Annotated[TensorLike, _STATES, _SIGMOID]
        ci: Annotated[TensorLike, _STATES, _TANH]
        co: Annotated[TensorLike, _STATES, _TANH]
        h: Annotated[TensorLike, _STATES, _TANH]
        cs_grad: Annotated[TensorLike, _STATES]
        h_grad: Annotated[TensorLike, _STATES]

    class Outputs(Tensors):
        x_grad: Annotated[Tensor, _INPUTS]
        cs_prev_grad: Annotated[Tensor, _STATE]
        h_prev_grad: Annotated[Tensor, _STATE]
        w_grad: Annotated[Tensor, _KERNEL]
        wci_grad: Annotated[Tensor, _PER_UNIT]
        wcf_grad: Annotated[Tensor, _PER_UNIT]
        wco_grad: Annotated[Tensor, _PER_UNIT]
        b_grad: Annotated[Tensor, _BIAS]

    class Inst(Inputs, Outputs, Edges): ...

    call = Call(Inputs, Outputs)
    build = Build(Inputs, Inst)


class BlockLSTMGrad(_SequenceGrad):
    """LSTMBlockCellGrad from step `seq_len_max - 1` down to 0, for BlockLSTM.

    [x_grad, h_prev_grad] = dz @ transpose(w)
    w_grad = transpose([x, h_prev]) @ dz
    b_grad = sum(dz)
    """


class BlockLSTMGradV2(_SequenceGrad):
    """BlockLSTMGrad for BlockLSTMV2, whose columns are in the order i, f, c, o."""


class _GRUInputs(Tensors):
    x: Annotated[TensorLike, _INPUT]
    h_prev: Annotated[TensorLike, _STATE]
    w_ru: Annotated[TensorLike, Shape("features + units, 2 * units")]
    w_c: Annotated[TensorLike, Shape("features + units, units")]
    b_ru: Annotated[TensorLike, Shape("2 * units")]
    b_c: Annotated[TensorLike, _PER_UNIT]


class GRUBlockCell(_Recurrent):
    """One GRU step. The reset gate acts before the matrix product.

    [r, u] = sigmoid([x, h_prev] @ w_ru + b_ru)
    c = tanh([x, r * h_prev] @ w_c + b_c)
    h = u * h_prev + (1 - u) * c
    """

    class Outputs(Tensors):
        r: Annotated[Tensor, _STATE, "The reset gate."]
        u: Annotated[Tensor, _STATE, "The update gate."]
        c: Annotated[Tensor, _STATE, "The candidate."]
        h: Annotated[Tensor, _STATE, "The output."]

    class Inst(_GRUInputs, Outputs, Edges): ...

    call = Call(_GRUInputs, Outputs)
    build = Build(_GRUInputs, Inst)


class GRUBlockCellGrad(_Recurrent):
    """One backward GRU step. The weights' gradients are left to the caller.

    d_c_bar = d_h * (1 - u) * (1 - c^2)
    [p, q]  = d_c_bar @ transpose(w_c)
    d_r_bar_u_bar = [q * h_prev * r * (1 - r), d_h * (h_prev - c) * u * (1 - u)]
    [m, n]  = d_r_bar_u_bar @ transpose(w_ru)
    d_x = m + p
    d_h_prev = n + q * r + d_h * u
    """

    class Inputs(_GRUInputs):
        r: Annotated[TensorLike, _STATE, _SIGMOID]
        u: Annotated[TensorLike, _STATE, _SIGMOID]
        c: Annotated[TensorLike, _STATE, _TANH]
        d_h: Annotated[TensorLike, _STATE]

    class Outputs(Tensors):
        d_x: Annotated[Tensor, _INPUT]
        d_h_prev: Annotated[Tensor, _STATE]
        d_c_bar: Annotated[Tensor, _STATE]
        d_r_bar_u_bar: Annotated[Tensor, Shape("batch, 2 * units")]

    class Inst(Inputs, Outputs, Edges): ...

    call = Call(Inputs, Outputs)
    build = Build(Inputs, Inst)


WRAPPERS = ("BlockLSTMV2", "BlockLSTMGradV2")
"""These differ from the ops without V2 in the order of their gates, and share their code."""
