"""The three forward ops and their Backprop ops."""

from typing import Annotated

from opdock import (
    Attr,
    Build,
    Call,
    DType,
    Edges,
    Invocation,
    Opaque,
    Shape,
    Tensor,
    TensorLike,
    Tensors,
    Within,
)
from opdock_cudnn.ops.base import (
    MODEL_RULES,
    _Model,
    _Projecting,
    layers_are_limited,
    params_suffice,
)

_NO_CELL = ("rnn_relu", "rnn_tanh", "gru")


def _in_either_order(first: str, width: str, **when: object) -> tuple[Shape, Shape]:
    time_major = Shape(f"{first}, batch, {width}", time_major=True, **when)
    return time_major, Shape(f"batch, {first}, {width}", time_major=False, **when)


def _as_wide_as_h(first: str, factor: str = "") -> tuple[Shape, ...]:
    return (
        *_in_either_order(first, f"{factor}units", num_proj=0),
        *_in_either_order(first, f"{factor}units", rnn_mode=_NO_CELL),
        *_in_either_order(first, f"{factor}num_proj"),
    )


_X = Shape("time, batch, features")
_Y = Shape("time, batch, directions * units")
_H = Shape("layers * directions, batch, units")
_C = Shape("layers * directions, batch, units", rnn_mode="lstm")
_X3 = _in_either_order("time", "features")
_Y3 = _as_wide_as_h("time", "directions * ")
_H3 = _as_wide_as_h("layers * directions")
_C3 = _in_either_order("layers * directions", "units", rnn_mode="lstm")
_PARAMS = Shape("params_size")
_NO_OUTPUT_C = Shape("", rnn_mode=_NO_CELL)
_NO_C_GRADIENT = Opaque(rnn_mode=_NO_CELL)

_INPUT_C = "The initial cell state. Other cells than the LSTM ignore it."
_OUTPUT = "The last layer's h at every step: the forward half, then the reverse half."
_OUTPUT_C = "The final cell state; an undefined scalar for other cells than the LSTM."
_ReserveSpace = Annotated[Tensor, Opaque(), "For the same kernel's Backprop op."]
_HostReserved = Annotated[Tensor, DType("int8"), Opaque(), "For the same kernel's Backprop op."]
_GivenReserveSpace = Annotated[TensorLike, Opaque(), "From the same kernel's forward op."]
_GivenHostReserved = Annotated[TensorLike, DType("int8"), Opaque(), "From the forward op."]


def _is_not_empty(call: Invocation) -> None:
    """There is at least one step, layer, unit and feature."""
    sources = {"time": "input", "features": "input", "layers": "input_h", "units": "the state"}
    for name, source in sources.items():
        size = call.sizes[name]
        call.require(size >= 1, f"{source} has {name} = {{}}, expected at least 1", size)


class _Running(_Model, rules=[_is_not_empty, *MODEL_RULES, params_suffice, layers_are_limited]):
    pass


class _Forward(_Running):
    is_training: Attr[bool] = Attr(
        True, "Whether dropout acts, and activations are kept for a gradient."
    )


class _Version3(_Projecting):
    time_major: Attr[bool] = Attr(
        True, "Otherwise the batch comes first. States are then reshaped, not transposed."
    )


class _Inputs(Tensors):
    input: Annotated[TensorLike, _X]
    input_h: Annotated[TensorLike, _H, "The initial h of each layer, forward before reverse."]
    input_c: Annotated[TensorLike, _C, _INPUT_C]
    params: Annotated[TensorLike, _PARAMS, "The packed buffer."]


class _InputsV3(Tensors):
    input: Annotated[TensorLike, *_X3]
    input_h: Annotated[TensorLike, *_H3, "The initial h of each layer, forward before reverse."]
    input_c: Annotated[TensorLike, *_C3, _INPUT_C]
    params: Annotated[TensorLike, _PARAMS, "The packed buffer."]
    sequence_lengths: Annotated[
        TensorLike, Shape("batch"), DType("int32"), Within(0, "time"), "In any order."
    ]


class CudnnRNN(_Forward):
    """A stack of recurrent layers, with all weights in one packed buffer.

    For each gate k:  u_k = x @ transpose(W_k) + bW_k,  v_k = h @ transpose(R_k) + bR_k

    rnn_relu, rnn_tanh:  h' = relu(u + v), or tanh(u + v)
    lstm (i, f, g, o):   i, f, o = sigmoid(u + v);  g = tanh(u_g + v_g)
                         c' = f * c + i * g;  h' = o * tanh(c')
    gru (r, z, n):       r, z = sigmoid(u + v);  n = tanh(u_n + r * v_n)
                         h' = (1 - z) * n + z * h
    """

    class Outputs(Tensors):
        output: Annotated[Tensor, _Y, _OUTPUT]
        output_h: Annotated[Tensor, _H, "The final h."]
        output_c: Annotated[Tensor, _C, _NO_OUTPUT_C, _OUTPUT_C]
        reserve_space: _ReserveSpace

    class Inst(_Inputs, Outputs, Edges): ...

    call = Call(_Inputs, Outputs)
    build = Build(_Inputs, Inst)


class CudnnRNNV2(_Forward):
    """CudnnRNN with one more output, in which a GPU notes the algorithm that it chose."""

    class Outputs(CudnnRNN.Outputs):
        host_reserved: _HostReserved

    class Inst(_Inputs, Outputs, Edges): ...

    call = Call(_Inputs, Outputs)
    build = Build(_Inputs, Inst)


class CudnnRNNV3(_Forward, _Version3):
    """CudnnRNN with a length for each sequence, a projection and a choice of layout.

    With num_proj:  h' = (o * tanh(c')) @ transpose(Q)

    Past its length a sequence's input is ignored and its output is zero. The reverse direction
    starts at its last step. A sequence of length 0 keeps its initial state.
    """

    class Outputs(Tensors):
        output: Annotated[Tensor, *_Y3, _OUTPUT]
        output_h: Annotated[Tensor, *_H3, "The final h."]
        output_c: Annotated[Tensor, *_C3, _NO_OUTPUT_C, _OUTPUT_C]
        reserve_space: _ReserveSpace
        host_reserved: _HostReserved

    class Inst(_InputsV3, Outputs, Edges): ...

    call = Call(_InputsV3, Outputs)
    build = Build(_InputsV3, Inst)


class CudnnRNNBackprop(_Running):
    """The gradients of CudnnRNN's inputs, given those of output, output_h and output_c.

    params_backprop has the layout of params, and is summed over time and the batch. Dropout has
    the masks of the forward call that gave reserve_space.
    """

    class Inputs(_Inputs):
        output: Annotated[TensorLike, _Y]
        output_h: Annotated[TensorLike, _H]
        output_c: Annotated[TensorLike, _C]
        output_backprop: Annotated[TensorLike, _Y]
        output_h_backprop: Annotated[TensorLike, _H]
        output_c_backprop: Annotated[TensorLike, _C]
        reserve_space: _GivenReserveSpace

    class Outputs(Tensors):
        input_backprop: Annotated[Tensor, _X]
        input_h_backprop: Annotated[Tensor, _H]
        input_c_backprop: Annotated[Tensor, _C, _NO_C_GRADIENT]
        params_backprop: Annotated[Tensor, _PARAMS]

    class Inst(Inputs, Outputs, Edges): ...

    call = Call(Inputs, Outputs)
    build = Build(Inputs, Inst)


class CudnnRNNBackpropV2(_Running):
    """CudnnRNNBackprop for CudnnRNNV2."""

    class Inputs(CudnnRNNBackprop.Inputs):
        host_reserved: _GivenHostReserved

    class Inst(Inputs, CudnnRNNBackprop.Outputs, Edges): ...

    call = Call(Inputs, CudnnRNNBackprop.Outputs)
    build = Build(Inputs, Inst)


class CudnnRNNBackpropV3(_Running, _Version3):
    """CudnnRNNBackprop for CudnnRNNV3.

    Past a sequence's length output_backprop is ignored, and input_backprop is zero.
    """

    class Inputs(_InputsV3):
        output: Annotated[TensorLike, *_Y3]
        output_h: Annotated[TensorLike, *_H3]
        output_c: Annotated[TensorLike, *_C3]
        output_backprop: Annotated[TensorLike, *_Y3]
        output_h_backprop: Annotated[TensorLike, *_H3]
        output_c_backprop: Annotated[TensorLike, *_C3]
        reserve_space: _GivenReserveSpace
        host_reserved: _GivenHostReserved

    class Outputs(Tensors):
        input_backprop: Annotated[Tensor, *_X3]
        input_h_backprop: Annotated[Tensor, *_H3]
        input_c_backprop: Annotated[Tensor, *_C3, _NO_C_GRADIENT]
        params_backprop: Annotated[Tensor, _PARAMS]

    class Inst(Inputs, Outputs, Edges): ...

    call = Call(Inputs, Outputs)
    build = Build(Inputs, Inst)
