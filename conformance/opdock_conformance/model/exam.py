"""A whole model as an exam. If it fails, its smallest failing pieces are reported in its place."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from opdock import Symptom
from opdock.extend.models import producer
from opdock.extend.testing import Request
from opdock_conformance import faults
from opdock_conformance.checks.exam import Exam, Skip
from opdock_conformance.messages import Evidence, Script
from opdock_conformance.model.causes import Cause
from opdock_conformance.model.nodes import listed, ops_of
from opdock_conformance.model.reduction import CrashJournal, Piece, Reduction
from opdock_conformance.model.script import run_script, script_of
from opdock_conformance.model.trial import Finding, Model, Target, trial
from opdock_conformance.oracle.failures import Failure
from opdock_conformance.results import Task
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Tally

MAX_HEADLINE = 400
_MAX_OPS_IN_A_NAME = 6


class ModelExam(Exam):
    """Its one case is the conversion with all of the model's calls.

    `scratch` is a folder that outlives the worker. With one, a crash is reduced too.
    """

    def __init__(self, model: Model, target: Target, scratch: str = "") -> None:
        self.model, self.target, self._scratch = model, target, scratch
        self.tally = Tally(declared_tolerance=target.tolerance)
        self.findings: Sequence[Finding] = ()

    def cases(self) -> Iterator[Case]:
        truth = self.model.truth
        if len(truth.random_outputs) == len(truth.graph.own_outputs):
            raise Skip("each output depends on random numbers, as when dropout is still on")
        yield Case(Request(0))

    def attrs(self, case: Case) -> Mapping[str, Any]:
        return {}

    def run(self, case: Case) -> None:
        self.findings = trial(self.model, self.target)
        if self.findings:
            raise self.findings[0].failure

    def completed(self, evidence: Evidence) -> Evidence:
        result = evidence.result
        if result.status == "passed":
            message = "\n".join([self.passed(), *self.model.truth.remarks])
            result = result.changed(message=message, cases=len(self.model.truth.feeds))
        return replace(evidence, result=result, case=None)

    def passed(self) -> str:
        outputs, calls = len(self.model.graph.own_outputs), len(self.model.truth.feeds)
        subject = f"its {outputs} outputs match" if outputs > 1 else "its output matches"
        return f"{subject} to rounding in {calls} calls"

    def parts(self, task: Task, failure: Failure) -> Iterator[tuple[Task, Exam]]:
        is_crash = failure.symptom.kind == "crash"
        if is_crash and not (self._scratch and "died" in str(failure)):
            return  # Each step of a search for a hang would take the whole time limit.
        journal = CrashJournal(Path(self._scratch), failure) if is_crash else None
        finding = self._plainest() if self.findings else Finding(failure)
        reduction = Reduction(self.model, self.target, finding, journal)
        cures: dict[str, bool] = {}
        is_explained = False
        for piece in reduction.pieces():
            is_explained = True
            cause = Cause(piece, reduction, self.model, self.target, cures)
            yield self.of_piece(task, finding, piece, cause, reduction)
        if reduction.rest:
            lines = [headline(finding), "It still fails without the other pieces that are named."]
            yield task, Explained(reduction.rest.failure, lines, self.tally)
        elif not is_explained:
            yield self.unreduced(task, finding, reduction.passes_with_fixed_sizes)

    def unreduced(self, task: Task, finding: Finding, graph_passes: bool) -> tuple[Task, Exam]:
        """Explain a failure that no piece shows, from the calls in which it came."""
        graph, lines = self.model.graph, [headline(finding)]
        nodes: list[str] = []
        is_first_right = self.findings and all(each.call for each in self.findings)
        if graph.state and (is_first_right or graph_passes):
            nodes = [producer(port.tensor) for port in graph.outputs[len(graph.own_outputs) :]]
            lines.append(
                f"It arises from the variables that it assigns, in {listed(graph, nodes)}."
            )
            if is_first_right:
                lines.append("The first call is right, so their new values do not reach the next.")
            if graph_passes:
                lines.append("Workaround, which was tried: make its state inputs and outputs.")
        elif is_first_right:
            lines.append("These inputs are right in a first call, so earlier calls leave a trace.")
        elif graph_passes and self.model.saved_model:
            lines.append("No piece of it fails: the fault is in how the SavedModel is read.")
            lines.append("Workaround, which was tried: convert its frozen graph, with fixed sizes.")
        explained = Explained(finding.failure, lines, self.tally, ops_of(graph, nodes))
        return task.changed(nodes=nodes), explained

    def _plainest(self) -> Finding:
        """Of the calls that fail as the first one did, take the smallest."""
        first, feeds = self.findings[0], self.model.truth.feeds
        alike = [each for each in self.findings if (each.output is None) == (first.output is None)]
        return min(alike, key=lambda each: sum(array.size for array in feeds[each.call]))

    def _script(self, piece: Piece, reduction: Reduction) -> Script | None:
        script = script_of(piece, self.target)
        with tempfile.TemporaryDirectory() as folder:
            key = ("script", piece.units)
            findings = reduction.guarded(key, lambda: run_script(script, self.target, folder))
        is_wrong = [each.failure.symptom.raised == "AssertionError" for each in findings]
        return script if is_wrong == [piece.finding.output is not None] else None

    def of_piece(
        self, task: Task, whole: Finding, piece: Piece, cause: Cause, reduction: Reduction
    ) -> tuple[Task, Exam]:
        graph, script = piece.model.graph, self._script(piece, reduction)
        is_error = piece.finding.output is None
        lines = [headline(piece.finding if is_error else whole), *cause.sentences()]
        if script is None:
            lines.append("There is no script, since one in plain TensorFlow did not fail.")
        outer = dict.fromkeys(graph.nodes[name].op for name in cause.nodes)
        op = "+".join(list(outer)[:_MAX_OPS_IN_A_NAME])
        name = "/".join([op, task.kernel, task.backend, cause.dtype, task.check, cause.nodes[0]])
        own = task.changed(id=name, op=op, dtype=cause.dtype, nodes=cause.nodes)
        arrays = zip(graph.inputs, piece.model.truth.feeds[0], strict=True)
        inputs = cause.symptom.inputs or {producer(port.tensor): array for port, array in arrays}
        case = Case(Request(0), cause.symptom.attrs, inputs)
        failure = piece.finding.failure
        seen = whole.failure.symptom  # A small error in a piece may be a gross one at the end.
        epsilon = faults.epsilon_of([cause.dtype])
        fields = {"severity": faults.severity_of(seen.kind, seen.error, seen.tolerance, epsilon)}
        return own, Explained(
            failure, lines, self.tally, cause.ops, script, case, cause.symptom, fields
        )


@dataclass
class Explained(Exam):
    """A failure that is already found, so that expected failures apply to it as to any other."""

    failure: Failure
    lines: Sequence[str]
    tally: Tally
    ops: Sequence[str] = ()
    script: Script | None = None
    case: Case = field(default_factory=lambda: Case(Request(0)))
    symptom: Symptom | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of its result."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Further attributes for expected failures to test."""

    def cases(self) -> Iterator[Case]:
        yield self.case

    def attrs(self, case: Case) -> Mapping[str, Any]:
        return {**case.attrs, **self.facts}

    def run(self, case: Case) -> None:
        failure = Failure("\n".join(self.lines))
        failure.symptom = replace(self.symptom or self.failure.symptom, message=str(failure))
        failure.worst = self.failure.worst
        raise failure

    def completed(self, evidence: Evidence) -> Evidence:
        result = evidence.result.changed(ops=list(self.ops), **self.fields)
        case = self.case if self.script else None
        return replace(evidence, result=result, case=case, script=self.script)


def headline(finding: Finding) -> str:
    text = " ".join(str(finding.failure).split())
    text = text if len(text) <= MAX_HEADLINE else f"{text[:MAX_HEADLINE]} ..."
    return f"in call {finding.call + 1}, {text}" if finding.call else text
