"""Cuts a failing model down to the smallest pieces that fail in the same way."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from opdock.extend import Switch
from opdock.extend.models import Cutter
from opdock_conformance import progress
from opdock_conformance.model.data import has_open_batch
from opdock_conformance.model.trial import Finding, Model, Target, are_alike, trial
from opdock_conformance.model.truth import Call, Truth
from opdock_conformance.oracle.failures import Failure

MAX_SEARCHES = 6
"""After so many pieces that are unlike each other, what else fails is reported as the rest."""
MAX_TRIMMED = 24
"""From a piece of more units than this, whole runs of them are dropped, and not single ones."""
Units = Sequence[tuple[str, ...]]


class Form(NamedTuple):
    """What a piece keeps of the model besides its nodes. A fault may need either."""

    keeps_open_sizes: bool = False
    feeds_weights: bool = False


@dataclass(frozen=True)
class Piece:
    units: Units
    model: Model
    finding: Finding

    @property
    def names(self) -> list[str]:
        own = {name for unit in self.units for name in unit}
        return [name for name in self.model.graph.nodes if name in own]


class CrashJournal:
    """Lets a search go on in a new worker: a step that began and never ended has crashed."""

    def __init__(self, folder: Path, crash: Failure) -> None:
        self._folder, self._crash = folder, crash
        folder.mkdir(exist_ok=True)

    def outcome(self, key: object, step: Callable[[], list[Finding]]) -> list[Finding]:
        record = self._folder / hashlib.sha256(repr(key).encode()).hexdigest()
        if record.exists():
            return [] if record.read_text() else [Finding(self._crash)]
        record.touch()
        findings = step()
        record.write_text(
            "" if any(f.failure.symptom.kind == "crash" for f in findings) else "ended"
        )
        return findings


class Reduction:
    def __init__(
        self, model: Model, target: Target, finding: Finding, journal: CrashJournal | None = None
    ) -> None:
        self._model, self._target, self._finding = model, target, finding
        self._journal = journal
        self._ops = {n.op for node in model.graph.nodes.values() for n in model.graph.within(node)}
        self._tried: dict[object, Piece | None] = {}
        self.form = Form()
        self.passes_with_fixed_sizes = False
        self.rest: Finding | None = None
        """What still fails without the pieces that were found."""
        self.cutter: Cutter

    def pieces(self) -> Iterator[Piece]:
        """Yield nothing if the model's graph does not fail as the model did."""
        failing = self._reproduced()
        remaining = list(failing.units) if failing else []
        for _ in range(MAX_SEARCHES):
            if failing is None:
                return
            piece = self._smallest(failing)
            for found in (piece, *self._copies(piece, remaining)):
                remaining = [unit for unit in remaining if unit not in found.units]
                yield found
            failing = self._failing(remaining) if any(map(self._computes, remaining)) else None
        self.rest = failing.finding if failing else None

    def alone(self, piece: Piece) -> Iterator[Piece]:
        """Yield each unit of a piece that fails without the others, in any way."""
        return filter(None, (self._failing([unit]) for unit in piece.units))

    def fails_with(self, piece: Piece, switch: Switch) -> bool:
        return bool(
            self.guarded(
                (piece.units, switch.how), lambda: trial(piece.model, self._target, switch.convert)
            )
        )

    def guarded(self, key: object, step: Callable[[], list[Finding]]) -> list[Finding]:
        """Take a step that may crash as the model did."""
        target = self._target
        key = (target.kernel, target.device, self.form, key)
        return self._journal.outcome(key, step) if self._journal else step()

    def _reproduced(self) -> Piece | None:
        """Find the plainest inputs and form with which the whole graph fails."""
        graph, whole = self._model.graph, self._finding.failure
        is_open = any(port.shape is None or None in port.shape for port in graph.inputs)
        forms = [Form(), Form(keeps_open_sizes=True)] if is_open else [Form()]
        if self._model.saved_model and self._target.converter.keeps_variables:
            forms.append(Form(is_open, feeds_weights=True))
        other = None
        for feed in self._feeds():
            try:
                with progress.of_the_reference():
                    self.cutter = Cutter(graph, feed)
            except tf.errors.OpError:
                continue
            self._tried.clear()
            self._rows = len(feed[0]) if feed and feed[0].ndim else 0
            units = self.cutter.units()
            for form in forms:
                self.form = form
                failing = self._failing(units)
                if failing and are_alike(whole, failing.finding.failure, self._ops):
                    return failing
                if self.form == Form():
                    self.passes_with_fixed_sizes = failing is None
                if failing and failing.finding.failure.symptom.kind == whole.symptom.kind:
                    other = self.cutter, self.form, self._rows, failing
        if other is None:
            return None
        self._tried.clear()
        self.cutter, self.form, self._rows, failing = other  # The same error, in other words.
        return failing

    def _feeds(self) -> Iterator[Call]:
        """One row of a batch is quicker, and makes a smaller script."""
        graph, (failure, call, _) = self._model.graph, self._finding
        feed = self._model.truth.feeds[min(call, len(self._model.truth.feeds) - 1)]
        rows = {len(a) for a, port in zip(feed, graph.inputs, strict=True) if has_open_batch(port)}
        row = failure.worst.index[0] if failure.worst and failure.worst.index else 0
        if len(rows) == 1 and max(row, 3) < min(rows):
            yield [
                array[row : row + 1] if has_open_batch(port) else array
                for array, port in zip(feed, graph.inputs, strict=True)
            ]
        yield feed

    def _failing(self, units: Units) -> Piece | None:
        """Return these units as a piece, if they fail in any way."""
        key = (self.form, tuple(units))
        if key not in self._tried:
            self._tried[key] = self._test(units)
        return self._tried[key]

    def _test(self, units: Units) -> Piece | None:
        graph, arrays = self.cutter.piece({name for unit in units for name in unit}, *self.form)
        if not graph.outputs:
            return None
        try:
            truth = Truth(graph, self._target.tolerance)
            truth.add(arrays)
        except (tf.errors.OpError, ValueError):  # TensorFlow itself needs more around it.
            return None
        truth.needs_finite = self._model.truth.needs_finite
        model = Model(truth)
        findings = self.guarded((self._rows, tuple(units)), lambda: trial(model, self._target))
        return Piece(units, model, findings[0]) if findings else None

    def _smallest(self, piece: Piece) -> Piece:
        first = piece.finding.failure

        def alike(units: Units) -> Piece | None:
            found = self._failing(units) if any(map(self._computes, units)) else None
            return found if found and are_alike(first, found.finding.failure, self._ops) else None

        piece = alike(self._behind(piece)) or piece
        while len(piece.units) > 3 and (
            half := next(filter(None, map(alike, _halves(piece.units))), None)
        ):
            piece = half
        length = max(len(piece.units) // 4, 1)
        while True:
            start = 0
            while start < len(piece.units):
                smaller = alike([*piece.units[:start], *piece.units[start + length :]])
                piece, start = (smaller, start) if smaller else (piece, start + length)
            if length == 1 or len(piece.units) > MAX_TRIMMED * length:
                return piece
            length //= 2

    def _computes(self, unit: tuple[str, ...]) -> bool:
        return any(self.cutter.graph.nodes[name].op not in ("Identity", "NoOp") for name in unit)

    def _behind(self, piece: Piece) -> Units:
        """Return the units that the wrong output needs."""
        graph, output = piece.model.graph, piece.finding.output
        if output is None:
            return piece.units
        needed = {node.name for node in graph.upstream([graph.outputs[output].tensor])}
        return [unit for unit in piece.units if needed.intersection(unit)]

    def _copies(self, piece: Piece, remaining: Units) -> Iterator[Piece]:
        """Yield the other nodes of a single faulty op that fail too, as in each of many layers."""
        nodes = self.cutter.graph.nodes
        if len(piece.names) > 1:
            return
        for unit in remaining:
            is_like = unit != piece.units[0] and len(unit) == 1
            if is_like and nodes[unit[0]].op == nodes[piece.names[0]].op:
                found = self._failing([unit])
                if found and are_alike(piece.finding.failure, found.finding.failure, self._ops):
                    yield found


def _halves(units: Units) -> list[Units]:
    """The middle one holds a fault that the cut between the others would part."""
    count, half = len(units), (len(units) + 1) // 2
    return [units[:half], units[count - half :], units[count // 4 : count // 4 + half]]
