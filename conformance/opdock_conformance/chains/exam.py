"""One chain as an exam. The judge of whole models tests and reduces it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from opdock import ChainNode, UnsupportedError
from opdock.extend.models import producer
from opdock.extend.testing import Request
from opdock_conformance.checks.exam import Exam
from opdock_conformance.model.causes import Cause
from opdock_conformance.model.exam import Explained, ModelExam, headline
from opdock_conformance.model.nodes import attrs_of, computing, ops_of
from opdock_conformance.model.reduction import Piece, Reduction
from opdock_conformance.model.trial import NOT_CONVERTED, Finding, Model, Target
from opdock_conformance.oracle.failures import Failure
from opdock_conformance.results import Task
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Tally

_SAYS_LACKING = re.compile(
    r"unsupported|not (\w+ )?(support|implement)|unimplemented|no registered", re.IGNORECASE
)
_MANNERS = {"error": "raises", "crash": "crash"}


class ChainExam(ModelExam):
    """`lacking` names its ops for which the device has no kernel, and which ran on the CPU."""

    def __init__(
        self, model: Model, target: Target, scratch: str, steps: Sequence[str], lacking: str
    ) -> None:
        super().__init__(model, target, scratch)
        self._steps, self._lacking = steps, lacking

    def run(self, case: Case) -> None:
        super().run(case)
        if self._lacking:
            raise UnsupportedError(self._lacking)

    def passed(self) -> str:
        return f"{super().passed()}: {'; '.join(self._steps)}"

    def parts(self, task: Task, failure: Failure) -> Iterator[tuple[Task, Exam]]:
        graph = self.model.graph
        for own, exam in super().parts(task, failure):
            if isinstance(exam, Explained):
                exam.ops = exam.ops or ops_of(graph, computing(graph, graph.nodes))
                exam.lines = [*exam.lines, f"The chain's steps: {'; '.join(self._steps)}."]
                own = own.changed(fault=_name_of_fault(own, exam))
            yield own, exam

    def of_piece(
        self, task: Task, whole: Finding, piece: Piece, cause: Cause, reduction: Reduction
    ) -> tuple[Task, Exam]:
        is_refused = piece.finding.failure.symptom.kind == "error"
        if is_refused and (lacking := next(filter(_is_lacking, reduction.alone(piece)), None)):
            op = ops_of(lacking.model.graph, lacking.names)[0]
            own = task.changed(id=f"{task.id}/{cause.nodes[0]}", op=op, dtype=cause.dtype)
            return own, _Unsupported(f"{op}: {headline(lacking.finding)}", self.tally)
        if is_refused and len(piece.units) > 1 and (wrong := next(reduction.alone(piece), None)):
            piece = wrong  # Its wrong result made a later op raise, as a divisor of 0 does.
            cause = Cause(piece, reduction, self.model, self.target, {})
        if len(cause.nodes) == len(cause.ops) == 1:  # It comes often, so no switch is tried.
            plain = replace(self.target, converter=replace(self.target.converter, switches=()))
            cause = Cause(piece, reduction, self.model, plain, {})
        own, exam = super().of_piece(task, whole, piece, cause, reduction)
        assert isinstance(exam, Explained)
        stage = cause.cure.stage if cause.cure else ""
        facts = {"nodes": _nodes(piece, reduction), "ops": cause.ops, "stage": stage}
        if piece.model.graph.library.functions:  # A loop's attributes tell a reader nothing.
            exam.case = replace(exam.case, attrs={})
        own = own.changed(id=f"{task.id}/{cause.nodes[0]}", nodes=[])
        return own, replace(exam, facts=facts)


@dataclass
class _Unsupported(Exam):
    reason: str
    tally: Tally

    def cases(self) -> Iterator[Case]:
        yield Case(Request(0))

    def attrs(self, case: Case) -> Mapping[str, Any]:
        return {}

    def run(self, case: Case) -> None:
        raise UnsupportedError(self.reason)


def _is_lacking(piece: Piece) -> bool:
    """Whether it is one op, which the runtime does not convert or says that it lacks."""
    graph, failure = piece.model.graph, piece.finding.failure
    is_one_op = len(ops_of(graph, piece.names)) == 1
    is_refused = str(failure).startswith(NOT_CONVERTED) or _SAYS_LACKING.search(str(failure))
    return bool(is_one_op and failure.symptom.kind == "error" and is_refused)


def _name_of_fault(task: Task, exam: Explained) -> str:
    """All pieces of the same ops that fail in one manner are one fault."""
    manner = _MANNERS.get(exam.failure.symptom.kind, "wrong result")
    return f"{' + '.join(sorted(exam.ops))} on {task.implementation}: {manner}"


def _nodes(piece: Piece, reduction: Reduction) -> list[ChainNode]:
    graph, cutter = piece.model.graph, reduction.cutter
    nodes = []
    for name in computing(graph, piece.names):
        operation = graph.imported.get_operation_by_name(name)
        count = len(operation.inputs)
        inputs = [cutter.values.get(tensor) for tensor in cutter.graph.nodes[name].input[:count]]
        sources = [graph.nodes[producer(tensor)].op for tensor in graph.nodes[name].input[:count]]
        attrs = attrs_of(operation)
        for attr, value in graph.nodes[name].attr.items():
            if function := graph.library.functions.get(value.func.name):
                attrs[attr] = _inner_nodes(function.nodes)
        nodes.append(ChainNode(operation.type, attrs, inputs, sources))
    return nodes


def _inner_nodes(nodes: Sequence[Any]) -> list[ChainNode]:
    """Those of a loop's or a branch's function. Only their constant inputs are known."""
    ops = {node.name: node.op for node in nodes}
    constants = {n.name: tf.make_ndarray(n.attr["value"].tensor) for n in nodes if n.op == "Const"}
    return [
        ChainNode(
            node.op,
            {},
            [constants.get(producer(tensor)) for tensor in node.input],
            [ops.get(producer(tensor), "Placeholder") for tensor in node.input],
        )
        for node in nodes
        if node.op != "Const"
    ]
