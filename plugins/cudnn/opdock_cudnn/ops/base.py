"""The attributes and rules that all eleven ops share."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from opdock import Attr, Invocation, Op
from opdock_cudnn.geometry import DIRECTIONS, Direction, Geometry, InputMode, RnnMode

Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
NumProj = Annotated[int, Field(ge=0)]

MAX_LAYERS = 1024
"""Each layer adds nodes to a trace, so a mistaken number would exhaust the memory."""


def geometry_of(call: Invocation) -> Geometry:
    return Geometry.of(call.attrs, *(call.sizes[name] for name in ("layers", "units", "features")))


def describe(geometry: Geometry) -> tuple[str, tuple[Any, ...]]:
    """Words for an error message, and the values of their `{}`."""
    projection = f", num_proj={geometry.num_proj}" if geometry.num_proj else ""
    kind = f"{geometry.direction} {geometry.rnn_mode} with {geometry.input_mode}{projection}"
    sizes = (geometry.layers, geometry.units, geometry.features)
    return f"a {kind}, layers={{}}, units={{}}, features={{}}", sizes


def skips_only_what_fits(call: Invocation) -> None:
    """`skip_input` needs as many features as units."""
    if call.attrs["input_mode"] == "skip_input":
        features, units = call.sizes["features"], call.sizes["units"]
        message = "input_mode is 'skip_input' with {} features, expected as many as units = {}"
        call.require(call.equal(features, units), message, features, units)


def projects_down(call: Invocation) -> None:
    """`num_proj` is at most the number of units. If the two are equal there is no projection."""
    if num_proj := geometry_of(call).num_proj:
        message = f"num_proj is {num_proj}, expected at most units = {{}}"
        call.require(call.sizes["units"] >= num_proj, message, call.sizes["units"])


def params_suffice(call: Invocation) -> None:
    """`params` has at least as many elements as CudnnRNNParamsSize gives. The rest is ignored."""
    geometry, given = geometry_of(call), call.sizes["params_size"]
    model, sizes = describe(geometry)
    needed = geometry.size
    message = f"params has {{}} elements, expected at least {{}} for {model}"
    call.require(given >= needed, message, given, needed, *sizes)


def layers_are_limited(call: Invocation) -> None:
    """There are at most 1,024 layers."""
    require_few_layers(call, call.sizes["layers"])


def require_few_layers(call: Invocation, layers: Any) -> None:
    # A number that is unknown until run time adds no nodes.
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise call.refusal(f"there are {layers} layers, expected at most {MAX_LAYERS}")


def _directions(attrs: Mapping[str, Any]) -> dict[str, int]:
    return {"directions": DIRECTIONS[attrs["direction"]]}


MODEL_RULES = (skips_only_what_fits, projects_down)


class _Model(Op, sizes=_directions):
    rnn_mode: Attr[RnnMode] = Attr("lstm", "The cell.")
    input_mode: Attr[InputMode] = Attr(
        "linear_input",
        "skip_input leaves out the first layer's W, so that each gate gets the input as it is. "
        "auto_select does so if there are as many features as units.",
    )
    direction: Attr[Direction] = Attr("unidirectional", "Whether each layer also runs backwards.")
    dropout: Attr[Annotated[float, Field(ge=0, lt=1)]] = Attr(
        0.0, "The share of each layer's output but the last's that training drops.", samples=(0.25,)
    )
    seed: Attr[Seed] = Attr(0, "With seed2, seeds dropout. (0, 0) is a seed like any other.")
    seed2: Attr[Seed] = Attr(0, "The second half of the seed.")


class _Projecting(_Model):
    # A sample may have just 2 units, and then only 1 projects.
    num_proj: Attr[NumProj] = Attr(
        0,
        "The width to which an LSTM projects h; 0 is none. Other cells ignore it.",
        samples=(1, 2),
    )
