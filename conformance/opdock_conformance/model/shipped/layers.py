"""Finds the layer at which a file goes wrong, and says why.

Figures for whole tensors blame the wrong layer, so each layer is also judged by its channels, by
the share that its range clips, and by what its own steps would do to the true values.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opdock import Array
from opdock.extend import Layer
from opdock.extend.models import Cutter, FrozenGraph, PlainSession, producer
from opdock_conformance.model.nodes import computing
from opdock_conformance.model.shipped import quality
from opdock_conformance.model.truth import Call
from opdock_conformance.results import Quality

MAX_CLIPPED = 0.02
POOR = 10.0
"""In dB. Healthy layers have about 20 or more."""
_FLOAT_ROUNDING = 70.0
"""In dB. A float layer with less differs by more than rounding."""
_SAME_TENSOR = 10.0
"""In dB. A tensor of another name that is this close is taken to be the same."""
_OUTLYING = 20
_JOINS = ("ConcatV2", "Pack")
_MOVES = ("Identity", "Reshape", "Transpose", "Squeeze", "ExpandDims", "StridedSlice")


@dataclass(frozen=True)
class Match:
    """A layer of the file, with the source's tensor that it stands for."""

    tensor: str
    layer: Layer
    true: Array
    """As rows of channels."""
    quality: Quality

    @property
    def rounded(self) -> Array:
        return _rounded(self.true, self.layer)


def matched(layers: Sequence[Layer], cutter: Cutter) -> list[Match]:
    """Pair by name where the name is a node's, and else by value. Unpaired layers are left out."""
    by_size: dict[int, list[str]] = {}
    for tensor, value in cutter.values.items():
        if cutter.varies(tensor) and value.dtype.kind == "f":
            by_size.setdefault(value.size, []).append(tensor)
    inputs, outputs = (
        {p.tensor for p in side} for side in (cutter.graph.inputs, cutter.graph.outputs)
    )
    matches: list[Match] = []
    for layer in layers:
        tensors = by_size.get(layer.value.size, []) if layer.value.size else []
        named = [tensor for tensor in tensors if _is_called(producer(tensor), layer.names[0])]
        best = _closest(layer, named, cutter)
        if best is None or best.quality.snr < _SAME_TENSOR:
            alike = [t for t in tensors if cutter.values[t].shape[1:] == layer.value.shape[1:]]
            other = _closest(layer, alike, cutter)
            if other and other.quality.snr >= _SAME_TENSOR:
                best = other
            elif best is None and "/" not in layer.names[0]:  # Converters rename both ends.
                is_first = layer is not layers[-1] and all(m.tensor in inputs for m in matches)
                ends = inputs if is_first else outputs
                best = _closest(layer, [tensor for tensor in alike if tensor in ends], cutter)
        matches += [best] if best else []
    return matches


def culprit(matches: Sequence[Match], cutter: Cutter, precision: str) -> tuple[list[str], str]:
    """Return the source's nodes that make up the layer at fault, and the cause in words."""
    for match in matches:
        if found := _own_fault(match, cutter):
            return _nodes(found[0], matches, cutter), found[1]
    if precision == "float32":
        first = next((match for match in matches if match.quality.snr < _FLOAT_ROUNDING), None)
        cause = "It is the first layer that differs by more than rounding"
        return (_nodes(first.tensor, matches, cutter), f"{cause}.") if first else ([], "")
    worst, drop, before = None, 0.0, quality.MIN_SNR[precision] + 30
    for match in matches:
        now = min(match.quality.snr, match.quality.median_channel)
        if before - now > drop:
            worst, drop = match, before - now
        before = min(before, now)
    if worst is None:
        return [], ""
    if not np.isfinite(worst.layer.value).all():
        cause = f"It is the first that is not finite: a weight or a value overflows {precision}."
    elif outlier := _outlier_before(worst, matches, cutter):
        return _nodes(outlier.tensor, matches, cutter), _of_outlier(outlier)
    else:
        cause = (
            f"It loses most, {drop:.0f} dB, although its range fits: its weights differ from "
            "the model's, or do not bear rounding."
        )
    return _nodes(worst.tensor, matches, cutter), cause


def joined_parts(graph: FrozenGraph, tensor: str, feeds: Sequence[Call]) -> list[Array] | None:
    """Return for each call which of a concat's inputs each element of an output comes from."""
    node = graph.nodes[producer(tensor)]
    while node.op in _MOVES:
        node = graph.nodes[producer(node.input[0])]
    if node.op not in _JOINS:
        return None
    session, inputs = PlainSession(graph), list(dict.fromkeys(node.input[: node.attr["N"].i]))
    found = []
    for feed in feeds:
        pairs = enumerate(zip(inputs, session.fetch(inputs, feed), strict=True))
        numbered = {name: np.full_like(value, number) for number, (name, value) in pairs}
        found += session.fetch([tensor], feed, numbered)
    return found


def _own_fault(match: Match, cutter: Cutter) -> tuple[str, str] | None:
    """Return the tensor to blame and why, if the layer's range or steps alone spoil it."""
    layer, figures = match.layer, match.quality
    if not layer.limits or figures.own_loss is None:
        return None
    if (figures.clipped or 0) > MAX_CLIPPED and quality.snr(match.rounded, match.true) < 2 * POOR:
        return match.tensor, (
            f"Its calibration range clips {figures.clipped:.0%} of its values: it holds "
            f"{_span(layer.limits)}, and they span {_span(match.true)}. "
            "Calibrate on data like the real inputs, with the same preprocessing."
        )
    for join in _joins_near(match.tensor, cutter):
        node = cutter.graph.nodes[join]
        parts = [cutter.values[tensor] for tensor in node.input[: node.attr["N"].i]]
        lost = [p for p in parts if p.any() and quality.snr(_rounded(p, layer), p) < POOR]
        if lost and np.abs(cutter.values[f"{join}:0"]).max() > _OUTLYING * np.abs(lost[0]).max():
            return f"{join}:0", (
                f"It is a concat of unlike ranges ({'; '.join(map(_span, parts[:4]))}), "
                f"which share steps of {layer.step:.3g}. Scale them alike, or keep them apart."
            )
    if figures.own_loss >= POOR:
        return None
    if _outlying_factor(match.true) > _OUTLYING:
        return match.tensor, _of_outlier(match)
    return match.tensor, (
        f"Its calibration range is too wide: it holds {_span(layer.limits)}, in steps of "
        f"{layer.step:.3g}, and most of its values lie "
        f"within {np.quantile(np.abs(match.true), 0.9):.3g} of 0."
    )


def _outlier_before(match: Match, matches: Sequence[Match], cutter: Cutter) -> Match | None:
    """A layer with integer weights alone rounds its input, so the fault may lie in that."""
    nodes = _nodes(match.tensor, matches, cutter)
    read = {tensor for name in nodes for tensor in cutter.graph.nodes[name].input}
    inputs = (each for each in matches if each.tensor in read)
    return next((each for each in inputs if _outlying_factor(each.true) > _OUTLYING), None)


def _of_outlier(match: Match) -> str:
    channel, factor = int(np.abs(match.true).max(0).argmax()), _outlying_factor(match.true)
    return (
        f"It has an outlying channel: channel {channel} is {factor:.0f} times as large as the "
        "median one, and sets the steps for all. Rescale it, or keep this layer in floats."
    )


def _outlying_factor(rows: Array) -> float:
    peaks = np.abs(rows).max(0)
    return float(peaks.max() / np.median(peaks[peaks > 0])) if peaks.any() else 0.0


def _joins_near(tensor: str, cutter: Cutter) -> Iterator[str]:
    """Yield the concat that made the tensor, and those that read it, whose steps it gets."""
    nodes, name = cutter.graph.nodes, producer(tensor)
    while nodes[name].op in _MOVES:
        name = producer(nodes[name].input[0])
    near = (name, *cutter.readers.get(tensor, ()))
    return (each for each in near if nodes[each].op in _JOINS and f"{each}:0" in cutter.values)


def _nodes(tensor: str, matches: Sequence[Match], cutter: Cutter) -> list[str]:
    """Return the nodes between this tensor and the earlier ones that the file has too."""
    graph = cutter.graph
    last = graph.nodes[producer(tensor)]
    while last.op == "Identity":
        last = graph.nodes[producer(last.input[0])]
    if last.op in (*_JOINS, "Placeholder"):
        return [last.name]
    others = {producer(match.tensor) for match in matches} - {last.name}
    found, waiting = set(), [last.name]
    while waiting:
        name = waiting.pop()
        if name not in found and name not in others:
            found.add(name)
            waiting += (producer(each) for each in graph.nodes[name].input if cutter.varies(each))
    return computing(graph, (name for name in graph.nodes if name in found))


def _is_called(node: str, name: str) -> bool:
    """A converter may put a call's name before a node's, and a digit after it."""
    node, name = (re.sub(r"\w*PartitionedCall\w*/", "", each) for each in (node, name))
    return re.search(rf"(^|/){re.escape(node)}\d?$", name) is not None


def _closest(layer: Layer, tensors: Sequence[str], cutter: Cutter) -> Match | None:
    if not tensors:
        return None
    flat = layer.value.ravel()
    step = max(flat.size // 20_000, 1) | 1  # A sample is enough to choose.
    tensor = max(
        tensors, key=lambda t: float(quality.snr(flat[::step], cutter.values[t].ravel()[::step]))
    )
    true = quality.as_rows([cutter.values[tensor]])
    figures = quality.quality_of(producer(tensor), flat.reshape(true.shape), true)
    if layer.limits:
        (low, high), own = layer.limits, quality.channel_snrs(_rounded(true, layer), true)
        is_clipped = (true < low - layer.step) | (true > high + layer.step)
        figures = figures.changed(
            clipped=round(float(is_clipped.mean()), 4), own_loss=round(float(np.median(own)), 1)
        )
    return Match(tensor, layer, true.astype(np.float32), figures)


def _rounded(values: Array, layer: Layer) -> Array:
    assert layer.limits is not None
    return np.asarray(np.clip(np.rint(values / layer.step) * layer.step, *layer.limits))


def _span(values: Array | tuple[float, float]) -> str:
    return f"{np.min(values):.3g} to {np.max(values):.3g}"
