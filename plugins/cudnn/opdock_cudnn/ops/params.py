"""The five ops on the packed buffer."""

import math
from typing import Annotated

import numpy as np
from pydantic import PositiveInt

from opdock import (
    FLOATS,
    Attr,
    Build,
    Call,
    Count,
    DType,
    Edges,
    Invocation,
    Shape,
    Size,
    Tensor,
    TensorLike,
    TensorList,
    Tensors,
    TypeAttr,
)
from opdock_cudnn.geometry import Dims
from opdock_cudnn.ops.base import (
    MODEL_RULES,
    _Model,
    _Projecting,
    describe,
    geometry_of,
    layers_are_limited,
    params_suffice,
    require_few_layers,
)

_WORKED_OUT = "Worked out from the sizes if it is not set."


def _size_fits(call: Invocation) -> None:
    """The size fits the dtype S."""
    size, dtype = geometry_of(call).size, call.attrs["S"]
    message = f"the buffer has {{}} elements, more than S = {dtype} can hold"
    call.require(size <= np.iinfo(dtype).max, message, size)


def _count_names(call: Invocation) -> tuple[str, str]:
    is_v1 = "num_params" in call.attrs
    return ("num_params", "num_params") if is_v1 else ("num_params_weights", "num_params_biases")


def _counts_fit(call: Invocation) -> None:
    """Each direction of each layer has two weights and two biases a gate, and any projection."""
    geometry = geometry_of(call)
    model, sizes = describe(geometry)
    counts = (geometry.weight_count, geometry.bias_count)
    for attr, tensors, count in zip(_count_names(call), ("weights", "biases"), counts, strict=True):
        if call.attrs[attr] is None:
            if not isinstance(count, int):
                raise call.refusal(
                    f"{attr} is not set, and cannot be worked out from sizes that are unknown "
                    "until run time; set it"
                )
            call.attrs[attr] = count
        given = call.attrs[attr]
        message = f"{attr}, the number of {tensors}, is {given}, expected {{}} for {model}"
        call.require(call.equal(count, given), message, count, *sizes)
    # Unknown sizes put off the check above, but the lists are cut up now.
    weights, biases = (call.attrs[attr] for attr in _count_names(call))
    passes, odd = divmod(biases, 2 * geometry.gates)
    if odd or passes % geometry.directions or weights - biases not in (0, passes):
        raise call.refusal(
            f"{weights} weights and {biases} biases fit no {geometry.direction} "
            f"{geometry.rnn_mode}: expected {2 * geometry.gates * geometry.directions} biases a "
            "layer, and as many weights besides the projections"
        )
    if not isinstance(geometry.layers, int):
        require_few_layers(call, passes // geometry.directions)


def _canonical_shapes(call: Invocation) -> dict[str, list[Dims]]:
    shapes = geometry_of(call).canonical_shapes(*(call.attrs[a] for a in _count_names(call)))
    return dict(zip(("weights", "biases"), shapes, strict=True))


def _gives_canonical_shapes(call: Invocation) -> None:
    """Each W and R has a row for each unit, and Q a column. A skipped W has no columns."""
    for name, shapes in _canonical_shapes(call).items():
        call.set_output_shape(name, shapes)


def _pieces_fit(call: Invocation) -> None:
    """Each weight and bias has the element count of its canonical shape, in any shape."""
    model, sizes = describe(geometry_of(call))
    for name, shapes in _canonical_shapes(call).items():
        for index, shape in enumerate(shapes):
            given, wanted = call.element_count(name, index), math.prod(shape)
            product = " x ".join(["{}"] * len(shape))
            message = f"{name}[{index}] has {{}} elements, expected {product} for {model}"
            call.require(call.equal(given, wanted), message, given, *shape, *sizes)
    call.set_output_shape("params", [geometry_of(call).size])


class _Sizes(Tensors):
    num_layers: Annotated[TensorLike, DType("int32"), Size("layers", minimum=1)]
    num_units: Annotated[TensorLike, DType("int32"), Size("units", minimum=1), "Before projection."]
    input_size: Annotated[TensorLike, DType("int32"), Size("features", minimum=1)]


class CudnnRNNParamsSize(_Projecting, rules=[*MODEL_RULES, _size_fits]):
    """The number of elements in the packed buffer.

    With L layers, D directions, G gates, H units, an h of width O, a projection of width P (or 0)
    and K features (0 where the input is skipped):

    params_size = D * (G * H * (K + (L - 1) * D * O + L * O + 2 * L) + L * P * H)
    """

    T = TypeAttr(*FLOATS, doc="The buffer's dtype.")
    S = TypeAttr("int32", "int64", doc="The result's dtype.")

    class Outputs(Tensors):
        params_size: Annotated[Tensor, Shape("1"), DType("S")]

    class Inst(_Sizes, Outputs, Edges): ...

    call = Call(_Sizes, Outputs)
    build = Build(_Sizes, Inst)


class _Packed(_Sizes):
    params: Annotated[TensorLike, Shape("params_size"), "The packed buffer."]


class _ToCanonical(
    _Model,
    rules=[*MODEL_RULES, _counts_fit, params_suffice, layers_are_limited, _gives_canonical_shapes],
):
    pass


class CudnnRNNParamsToCanonical(_ToCanonical):
    """Cuts the packed buffer into one matrix and one bias for each gate.

    For each layer, forward before reverse:
    weights += [W of each gate] + [R of each gate]
    biases  += [bW of each gate] + [bR of each gate]
    """

    num_params: Attr[PositiveInt | None] = Attr(None, f"The length of each list. {_WORKED_OUT}")

    class Outputs(Tensors):
        weights: Annotated[tuple[Tensor, ...], Count("num_params")]
        biases: Annotated[tuple[Tensor, ...], Count("num_params")]

    class Inst(_Packed, Outputs, Edges): ...

    call = Call(_Packed, Outputs)
    build = Build(_Packed, Inst)


class CudnnRNNParamsToCanonicalV2(_ToCanonical, _Projecting):
    """CudnnRNNParamsToCanonical, with the projection Q after each direction's last R."""

    num_params_weights: Attr[PositiveInt | None] = Attr(None, f"How many weights. {_WORKED_OUT}")
    num_params_biases: Attr[PositiveInt | None] = Attr(None, f"How many biases. {_WORKED_OUT}")

    class Outputs(Tensors):
        weights: Annotated[tuple[Tensor, ...], Count("num_params_weights")]
        biases: Annotated[tuple[Tensor, ...], Count("num_params_biases")]

    class Inst(_Packed, Outputs, Edges): ...

    call = Call(_Packed, Outputs)
    build = Build(_Packed, Inst)


class _ToParams(_Model, rules=[*MODEL_RULES, _counts_fit, layers_are_limited, _pieces_fit]):
    class Outputs(Tensors):
        params: Annotated[Tensor, "The packed buffer."]


class CudnnRNNCanonicalToParams(_ToParams):
    """The inverse of CudnnRNNParamsToCanonical.

    params = concat(flatten(piece) for piece in weights + biases)
    """

    num_params: Attr[PositiveInt] = Attr(..., "The length of each list.")

    class Inputs(_Sizes):
        weights: Annotated[TensorList, Count("num_params")]
        biases: Annotated[TensorList, Count("num_params")]

    class Inst(Inputs, _ToParams.Outputs, Edges): ...

    call = Call(Inputs, _ToParams.Outputs)
    build = Build(Inputs, Inst)


class CudnnRNNCanonicalToParamsV2(_ToParams, _Projecting):
    """The inverse of CudnnRNNParamsToCanonicalV2.

    params = concat(flatten(piece) for piece in weights + biases)
    """

    num_params_weights: Attr[PositiveInt] = Attr(..., "How many weights.")
    num_params_biases: Attr[PositiveInt] = Attr(..., "How many biases.")

    class Inputs(_Sizes):
        weights: Annotated[TensorList, Count("num_params_weights")]
        biases: Annotated[TensorList, Count("num_params_biases")]

    class Inst(Inputs, _ToParams.Outputs, Edges): ...

    call = Call(Inputs, _ToParams.Outputs)
    build = Build(Inputs, Inst)
