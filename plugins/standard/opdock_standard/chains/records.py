"""How the faults that chains find are recorded. A record holds only where its cause is present."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opdock import Array, ChainNode, Example, ExpectedFailure

CHECK = "values.chain"
SUMS = "AddV2 Sub BiasAdd"
CONVOLUTIONS = "Conv2D DepthwiseConv2dNative Conv2DBackpropInput"
GROWING_LIST = (
    "tf.while_loop(lambda i, y, a: i < 2, lambda i, y, a: (i + 1, y * 2, a.write(i, y)), "
    "(0, x, tf.TensorArray(x.dtype, 0, dynamic_size=True, element_shape=x.shape)))[2].stack()"
)


class Piece:
    """The smallest part of a chain that fails."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        self.nodes: list[ChainNode] = attrs["nodes"]
        self.ops, self.stage = set(attrs["ops"]), attrs["stage"]

    def has(self, ops: str) -> bool:
        return self.ops >= set(ops.split())

    def has_only(self, ops: str) -> bool:
        return self.ops <= set(ops.split())

    def each(self, ops: str, after: str = "") -> Iterator[ChainNode]:
        """Yield the nodes of these ops, if they read a node of one of those."""
        for node in self.nodes:
            if node.op in ops.split() and (not after or set(node.sources) & set(after.split())):
                yield node

    def one(self, ops: str, after: str = "") -> ChainNode:
        """It raises if there is none, and the record then does not hold."""
        return next(self.each(ops, after))

    def adds_axes(self, ops: str) -> bool:
        """Whether a node of these ops has a constant of more axes than its other input."""
        return any(
            constant_of(node).ndim > operand_of(node, "Const").ndim
            for node in self.each(ops)
            if "Const" in node.sources
        )


def constant_of(node: ChainNode) -> Array:
    return np.asarray(node.inputs[node.sources.index("Const")])


def operand_of(node: ChainNode, besides: str) -> Array:
    """Of a node's two inputs, the one that does not come from one of these ops."""
    index = 1 if node.sources[0] in besides.split() else 0
    return np.asarray(node.inputs[index])


def ramp(*shape: int) -> Array:
    """Distinct numbers of both signs, for examples."""
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape) - 2


def example(chain: str, open_batch: bool = False, **inputs: Any) -> Example:
    """Inputs that are lists are float32."""
    arrays = {k: v if hasattr(v, "dtype") else np.float32(v) for k, v in inputs.items()}
    return Example(arrays, check=CHECK, chain=chain, open_batch=open_batch)


def of_a_rewrite(
    kernel: str, reason: str, shown: Example, when: Callable[[Piece], object], **facts: Any
) -> ExpectedFailure:
    """`when` says whether a piece has what the rewrite needs to go wrong."""
    return of_one_op(
        kernel, "*", reason, shown, when=lambda attrs, inputs: when(Piece(attrs)), **facts
    )


def of_grappler(
    reason: str, shown: Example, when: Callable[[Piece], object], **facts: Any
) -> ExpectedFailure:
    """A rewrite that TensorFlow makes for every device. A vendor's own of that kind still fails."""

    def holds(piece: Piece) -> object:
        return piece.stage.startswith("Grappler") and when(piece)

    return of_a_rewrite("native", reason, shown, holds, backend="*", **facts)


def of_one_op(kernel: str, ops: str, reason: str, shown: Example, **facts: Any) -> ExpectedFailure:
    """`facts` are fields of `ExpectedFailure`. With a `message`, the failure is an error."""
    facts.setdefault("backend", "cpu")
    facts.setdefault("failure", "error" if "message" in facts else "value")
    if "value" in facts["failure"]:
        facts.setdefault("max_error", math.inf)
    return ExpectedFailure(ops, kernel, CHECK, reason, examples=[shown], **facts)
