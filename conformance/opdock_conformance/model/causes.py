"""Says of a failing piece what it is, where its fault arises, and what cures it."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import tensorflow as tf

from opdock import Symptom
from opdock.extend import Switch
from opdock.extend.models import producer
from opdock_conformance import environment
from opdock_conformance.expected.matching import covers, holds_in, matches
from opdock_conformance.model.nodes import attrs_of, computing, dtype_of, inputs_of, listed, ops_of
from opdock_conformance.model.reduction import Piece, Reduction
from opdock_conformance.model.trial import NOT_CONVERTED, Model, Target, trial


class Cause:
    """`cures` has, by switch, whether it made the whole model pass. All pieces share it."""

    def __init__(
        self,
        piece: Piece,
        reduction: Reduction,
        whole: Model,
        target: Target,
        cures: dict[str, bool],
    ) -> None:
        self._piece, self._reduction, self._whole = piece, reduction, whole
        self._target, self._cures, self._graph = target, cures, piece.model.graph
        self.nodes = computing(self._graph, piece.names) or piece.names
        self.ops = ops_of(self._graph, self.nodes)
        self.dtype = dtype_of(self._graph, self.nodes[0])

    @functools.cached_property
    def symptom(self) -> Symptom:
        """For one node, in the terms of its op, as expected failures have it."""
        failure, _, output = self._piece.finding
        if len(self.nodes) > 1:
            return replace(failure.symptom, tensor="")
        node, tensor = self._graph.imported.get_operation_by_name(self.nodes[0]), ""
        if output is not None and producer(self._graph.outputs[output].tensor) == node.name:
            index = int(self._graph.outputs[output].tensor.partition(":")[2])
            tensor = node.op_def.output_arg[min(index, len(node.op_def.output_arg) - 1)].name
        return replace(
            failure.symptom, tensor=tensor, attrs=attrs_of(node), inputs=self._inputs(node)
        )

    @functools.cached_property
    def cure(self) -> Switch | None:
        """The first switch with which the piece is right."""
        switches = self._target.converter.switches
        return next((s for s in switches if not self._reduction.fails_with(self._piece, s)), None)

    def sentences(self) -> Iterator[str]:
        total = len(computing(self._whole.graph, self._whole.graph.nodes))
        nodes = listed(self._graph, self.nodes)
        yield f"The smallest piece that fails is {len(self.nodes)} of {total} nodes: {nodes}."
        failure, _, output = self._piece.finding
        if output is not None:
            port = self._graph.outputs[output]
            own = str(failure).replace(port.name, port.tensor.removesuffix(":0"), 1)
            yield f"With the values that it had in the model, {own}."
        yield from self._place()
        if self._reduction.form.keeps_open_sizes and self._reduction.passes_with_fixed_sizes:
            yield "Workaround, which was tried: fix the inputs' open sizes, such as the batch size."
        elif self._reduction.form.feeds_weights:
            yield "It does not fail if its weights are constants."

    def _place(self) -> Iterator[str]:
        switches, kernel = self._target.converter.switches, self._target.kernel
        if cure := self.cure:
            yield f"It arises in {cure.stage}: with that off, the piece is right."
            if self._cures_the_model(cure):
                yield f"Workaround, which was tried on the whole model: {cure.how}"
        else:
            stages = switches[0].stage if len(switches) == 1 else "each optimizer"
            is_refused = str(self._piece.finding.failure).startswith(NOT_CONVERTED)
            also = f" It also fails with {stages} off." if switches and not is_refused else ""
            if len(self.nodes) == len(self.ops) == 1:
                yield f"It arises in one op: {self.ops[0]} fails alone on {kernel}.{also}"
            elif len(self._piece.units) == 1 or self._graph.library.functions:
                yield f"It arises in how {kernel} takes this loop, branch, list or call.{also}"
            else:
                yield f"It arises in the converter's rewrite of these nodes together.{also}"
        if reason := self._known_defect():
            yield f"Known of this op: {reason}"

    def _cures_the_model(self, switch: Switch) -> bool:
        if switch.how not in self._cures:
            findings = self._reduction.guarded(
                switch.how, lambda: trial(self._whole, self._target, switch.convert)
            )
            self._cures[switch.how] = not findings
        return self._cures[switch.how]

    def _known_defect(self) -> str | None:
        if len(self.nodes) > 1:
            return None
        for _, entry in self._target.registry.expected_failures():
            if (
                matches(self._graph.nodes[self.nodes[0]].op, entry.op)
                and fnmatchcase(self._target.kernel, entry.kernel)
                and matches(self.dtype, entry.dtype)
                and any(
                    check.startswith(("values", "shapes", "*")) for check in entry.check.split()
                )
                and covers(entry, self.symptom)
                and holds_in(entry, environment.describe())
            ):
                return entry.reason
        return None

    def _inputs(self, node: tf.Operation) -> Mapping[str, Any]:
        original = self._whole.graph.nodes[node.name]
        values = [self._reduction.cutter.values.get(t) for t in original.input[: len(node.inputs)]]
        return (
            {}
            if any(value is None for value in values)
            else inputs_of(self._target.registry, node, values)
        )
