"""A converted file as an exam."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from opdock import ModelError
from opdock.extend import ConvertedFile, Layer
from opdock.extend.models import Cutter
from opdock.extend.testing import numbers
from opdock_conformance import progress
from opdock_conformance.checks.exam import Exam
from opdock_conformance.execution.errors import as_failure
from opdock_conformance.messages import Evidence
from opdock_conformance.model.data import has_open_batch
from opdock_conformance.model.exam import Explained, ModelExam, headline
from opdock_conformance.model.nodes import listed, ops_of
from opdock_conformance.model.shipped import layers, pairing, quality
from opdock_conformance.model.sources import Source
from opdock_conformance.model.trial import (
    NOT_CONVERTED,
    Finding,
    Target,
    results_of,
    trial,
    wrong_outputs,
)
from opdock_conformance.model.truth import Call
from opdock_conformance.oracle.failures import Failure
from opdock_conformance.results import Quality, Task
from opdock_conformance.sampling.cases import Case

MAX_LAYER_ELEMENTS = 2**18
"""The layers are compared on rows of input that hold about this many elements."""


class FileExam(ModelExam):
    """Making one raises if the file is none of its kind, or if the data does not fit it."""

    def __init__(self, path: Path, source: Source, target: Target, scratch: str) -> None:
        assert target.converter.read is not None
        self._file: ConvertedFile | None = None
        self._unusable: Failure | None = None
        self._outputs: list[Quality] = []
        self._remarks: list[str] = []
        graph, signature = source.loaded.graph, source.loaded.signature
        try:
            file = target.converter.read(path, signature)
            self._pairings = pairing.input_pairings(graph.own_inputs, file.inputs)
        except (ModelError, OSError):
            raise
        except Exception as error:
            prefix = "" if isinstance(error, Failure) else f"{NOT_CONVERTED}: "
            self._unusable = as_failure(error).reworded(f"{prefix}{{}}")
            super().__init__(source.whole, target, scratch)
            return
        self._file, self._inputs = file, self._pairings[0]
        model = source.with_calls(self._inputs.narrowed(), file.precision != "float32")
        target = replace(target, tolerance=source.tolerance(graph, file.precision))
        super().__init__(model, target, scratch)

    def run(self, case: Case) -> None:
        if self._file is None:
            raise self._unusable or AssertionError
        truth = self.model.truth
        if len(self._pairings) > 1:
            self._inputs = min(self._pairings, key=self._error_with)
        results, self.findings = self._results(self._inputs, truth.calls)
        if not self.findings:
            outputs = self._paired_outputs(results)
            remarks = (self._inputs.remark("inputs"), outputs.remark("outputs"))
            self._remarks = list(filter(None, remarks))
            closest = self._paired_outputs(results, by_name=False)
            results = list(map(outputs.from_the_file, results, truth.results))
            is_float = self._file.precision == "float32"
            self.findings = list(wrong_outputs(truth, results) if is_float else self._poor(results))
            if self.findings and closest.places != outputs.places:
                self._remarks.append(f"Its names may be swapped. By value: {closest.order()}.")
        if self.findings:
            raise self.findings[0].failure

    def passed(self) -> str:
        assert self._file is not None
        first = super().passed()
        if self._file.precision != "float32":
            first = f"this file of {self._file.precision} is within its limits"
        return "\n".join([first, *map(_figures, self._outputs), *self._remarks])

    def completed(self, evidence: Evidence) -> Evidence:
        evidence = super().completed(evidence)
        return replace(evidence, result=evidence.result.changed(outputs=self._outputs))

    def parts(self, task: Task, failure: Failure) -> Iterator[tuple[Task, Exam]]:
        if self._file is None or not self.findings or self.findings[0].output is None:
            return
        lines = [headline(self.findings[0]), *map(_figures, self._outputs), *self._remarks]
        if self._file.precision == "float32":
            fresh = trial(self.model, self.target)
            if fresh and fresh[0].output is not None:
                self.findings = fresh  # The converter is at fault, and the model shows where.
                yield from super().parts(task, fresh[0].failure)
                return
            if not fresh:
                lines.append(
                    "A new conversion of the model is right, so the file was made from other "
                    "weights, or with other settings."
                )
        nodes, figures = self._diagnosed(lines)
        fields = {"outputs": self._outputs, "layers": figures}
        ops = ops_of(self.model.graph, nodes)
        yield task.changed(nodes=nodes), Explained(failure, lines, self.tally, ops, fields=fields)

    def _results(
        self, inputs: pairing.Pairing, calls: Sequence[Call]
    ) -> tuple[list[Call], list[Finding]]:
        assert self._file is not None
        return results_of(self._file.start, list(map(inputs.for_the_file, calls)))

    def _paired_outputs(self, results: Sequence[Call], by_name: bool = True) -> pairing.Pairing:
        assert self._file is not None
        pairs = list(zip(results, self.model.truth.results, strict=False))[:4]

        def error(index: int, place: int) -> float:
            return sum(pairing.relative_error(got[place], own[index]) for got, own in pairs)

        return pairing.output_pairing(
            self.model.graph.own_outputs, self._file.outputs, error, by_name
        )

    def _error_with(self, inputs: pairing.Pairing) -> float:
        results, raised = self._results(inputs, self.model.truth.calls[:1])
        if raised:
            return np.inf
        expected = self.model.truth.results[0]
        got = self._paired_outputs(results).from_the_file(results[0], expected)
        return sum(map(pairing.relative_error, got, expected))

    def _poor(self, results: Sequence[Call]) -> Iterator[Finding]:
        """Judge each output of a quantized file over all calls."""
        assert self._file is not None
        truth, tolerance = self.model.truth, self.target.tolerance
        for index, port in enumerate(truth.graph.own_outputs):
            got, own = ([each[index] for each in side] for side in (results, truth.results))
            if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(got, own, strict=True)):
                yield from (f for f in wrong_outputs(truth, results) if f.output == index)
            elif index in truth.random_outputs or not any(array.size for array in own):
                continue
            elif _are_labels(own, port.dtype):
                same = np.concatenate([np.ravel(a == b) for a, b in zip(got, own, strict=True)])
                self._remarks.append(f"`{port.name}`: {same.mean():.0%} of its elements agree")
                if same.mean() < (1 - tolerance.rtol if tolerance else quality.MIN_AGREEMENT):
                    text = f"`{port.name}` is right in only {same.mean():.0%} of its elements"
                    yield Finding(Failure(text, "value", port.name), 0, index)
            else:
                rows = quality.as_rows(got), quality.as_rows(own)
                self._outputs.append(figures := quality.quality_of(port.name, *rows))
                if tolerance:
                    reasons = quality.beyond(tolerance, *rows)
                else:
                    parts = layers.joined_parts(truth.graph, port.tensor, truth.feeds)
                    numbered = quality.as_rows(parts) if parts else None
                    reasons = quality.shortfalls(figures, *rows, self._file.precision, numbered)
                yield from (Finding(quality.failure_of(figures, r), 0, index) for r in reasons)

    def _diagnosed(self, lines: list[str]) -> tuple[list[str], list[Quality]]:
        """Return the nodes of the layer at fault, and each layer's figures. `lines` gets why."""
        assert self._file is not None
        if self._file.layers is None:
            return [], []
        graph, truth = self.model.graph, self.model.truth
        call = 0 if graph.state else self.findings[0].call
        feed, found = self._rows_for_layers(call)
        with progress.of_the_reference():
            cutter = Cutter(graph, [*feed, *truth.feeds[call][len(feed) :]])
        matches = layers.matched(found, cutter)
        nodes, cause = layers.culprit(matches, cutter, self._file.precision)
        if nodes:
            lines += [f"The layer at fault is {listed(graph, nodes)}.", cause]
        return nodes, [match.quality for match in matches]

    def _rows_for_layers(self, first: int) -> tuple[Call, Sequence[Layer]]:
        """Return some rows of input with the file's layers. A fixed batch takes several calls."""
        assert self._file is not None and self._file.layers is not None
        ports, calls = self.model.graph.own_inputs, self.model.truth.calls[first:]
        elements = max(sum(array.size for array in calls[0]), 1)
        if not all(map(has_open_batch, ports)) or self.model.graph.state or not ports:
            calls = calls[:1]
        elif all(map(has_open_batch, self._inputs.narrowed())):
            is_batch = len({len(array) for array in calls[0]}) == 1 and calls[0][0].ndim > 1
            rows = max(len(calls[0][0]) * MAX_LAYER_ELEMENTS // elements, 1) if is_batch else None
            calls = [[array[:rows] for array in calls[0]]]
        else:
            shapes = [array.shape for array in calls[0]]
            calls = [call for call in calls if [array.shape for array in call] == shapes]
            calls = calls[: min(max(MAX_LAYER_ELEMENTS // elements, 1), 64)]
        runs = [self._file.layers(self._inputs.for_the_file(call)) for call in calls]
        if len(calls) == 1:
            return calls[0], runs[0]
        joined = [
            same[0]._replace(value=np.concatenate([np.atleast_1d(layer.value) for layer in same]))
            for same in zip(*runs, strict=True)
        ]
        return [np.concatenate(arrays) for arrays in zip(*calls, strict=True)], joined


def _are_labels(arrays: Sequence[np.typing.NDArray[np.generic]], dtype: str) -> bool:
    """Bytes are more likely pixels or scores than classes."""
    return not (
        dtype in ("uint8", "int8") or (numbers.is_inexact(dtype) and arrays[0].dtype.kind != "c")
    )


def _figures(figures: Quality) -> str:
    top1 = "" if figures.top1 is None else f", top-1 agrees in {figures.top1:.0%}"
    return (
        f"`{figures.name}`: signal-to-noise ratio {figures.snr:g} dB, "
        f"worst channel {figures.worst_channel:g} dB{top1}"
    )
