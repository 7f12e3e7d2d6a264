"""Loads the run's model once in each worker, and gives it its calls."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import tensorflow as tf

from opdock import Registry, Tolerance
from opdock.extend import Port
from opdock.extend.models import (
    Cutter,
    FrozenGraph,
    LoadedModel,
    checked_shapes,
    export,
    is_keras_file,
    load_model,
)
from opdock_conformance import progress
from opdock_conformance.errors import UsageError
from opdock_conformance.messages import Setup
from opdock_conformance.model import data
from opdock_conformance.model.made_up import add_made_up_calls
from opdock_conformance.model.nodes import computing, dtype_of, ops_of
from opdock_conformance.model.trial import Model
from opdock_conformance.model.truth import Call, Truth, cause_of
from opdock_conformance.results import WHOLE_MODEL

MADE_UP = (
    "The inputs were made up, with zeros, round values and several scales. "
    "--data FILE tests the model on its real ones."
)


class Source:
    def __init__(self, registry: Registry, setup: Setup) -> None:
        self._registry, self._setup, self._options = registry, setup, setup.options

    @functools.cached_property
    def loaded(self) -> LoadedModel:
        path, shapes = self._options.model, checked_shapes(self._options.inputs)
        assert path is not None
        with progress.of_the_reference():
            if is_keras_file(path):
                exported = Path(self._setup.scratch, "exported")
                if not exported.exists():  # The worker that plans the run writes it for all.
                    export(path, exported, shapes)
                path, shapes = exported, {}
            return load_model(path, self._registry, self._options.signature, shapes)

    @functools.cached_property
    def whole(self) -> Model:
        return self.with_calls(self.loaded.graph.own_inputs)

    def with_calls(self, ports: Sequence[Port], is_quantized: bool = False) -> Model:
        """`ports` are the inputs, with the sizes that the calls must have."""
        loaded, options = self.loaded, self._options
        try:
            truth = Truth(loaded.graph, self.tolerance(loaded.graph))
        except (ValueError, tf.errors.OpError) as error:
            raise UsageError(f"TensorFlow cannot load the model: {cause_of(error)}") from None
        if options.data is None:
            add_made_up_calls(truth, ports, options.seed, is_quantized)
        else:
            _add_data(truth, data.calls_of(options.data, ports), ports)
        if len(truth.feeds) == 1:
            truth.add(truth.calls[0])
        loaded.graph.page_out()  # A converter needs several times the model's size.
        made_up = [MADE_UP] if options.data is None else []
        notes = [*loaded.notes, *made_up, *_blind_spots(truth)]
        return Model(truth, loaded.saved_model, loaded.signature, notes)

    def selected(self, op: str | None) -> list[str]:
        """Return the nodes that `--op` and `--dtype` select."""
        graph, dtypes = self.loaded.graph, self._options.dtype
        return [
            name
            for name in computing(graph, graph.nodes)
            if op is None or op in ops_of(graph, [name])
            if not dtypes or dtype_of(graph, name) in dtypes
        ]

    def part(self, names: Sequence[str]) -> Model:
        """Return these nodes as a model, which each call feeds with what the whole gave them."""
        whole, truth = self.whole, None
        for feed in whole.truth.feeds:
            cutter = Cutter(whole.graph, feed)
            units = [unit for unit in cutter.units() if not set(unit).isdisjoint(names)]
            graph, arrays = cutter.piece({n for unit in units for n in unit}, keeps_open_sizes=True)
            truth = truth or Truth(graph, self.tolerance(graph))
            truth.add(arrays)
        assert truth is not None
        truth.needs_finite = whole.truth.needs_finite
        return replace(whole, truth=truth, saved_model=None)

    def tolerance(self, graph: FrozenGraph, precision: str = "") -> Tolerance | None:
        """Return the user's first that is for whole models, or for one of the graph's ops."""
        if not self._setup.tolerances:
            return None
        nodes = computing(graph, graph.nodes)
        named = {(graph.nodes[name].op, dtype_of(graph, name)) for name in nodes}
        named |= {(WHOLE_MODEL, port.dtype) for port in (*graph.inputs, *graph.outputs)}
        named |= {(WHOLE_MODEL, precision)} if precision else set()
        for entry in self._setup.tolerances:
            if any(fnmatchcase(op, entry.op) and fnmatchcase(t, entry.dtype) for op, t in named):
                return Tolerance(entry.rtol, entry.atol)
        return None


def _add_data(truth: Truth, calls: Sequence[Call], ports: Sequence[Port]) -> None:
    try:
        for call in calls:
            truth.add(call)
    except (tf.errors.OpError, ValueError) as error:
        raise UsageError(
            f"TensorFlow cannot run the model on this data, on the CPU: {cause_of(error)}"
        ) from None
    if other := data.with_other_batch(calls[0], ports):
        with contextlib.suppress(tf.errors.OpError, ValueError):  # The axis may be no batch.
            truth.add(other)


def _blind_spots(truth: Truth) -> list[str]:
    """Return a sentence for each output that could hide a fault."""
    found = []
    for index, port in enumerate(truth.graph.own_outputs):
        arrays = [results[index] for results in truth.results]
        values = np.concatenate([array.ravel() for array in arrays])
        rows = [row for array in arrays for row in (array if array.ndim > 1 else [array])]
        given = {b"".join(a.tobytes() for a in call) for call in truth.calls}
        is_same = len(given) > 1 and all(np.array_equal(row, rows[0]) for row in rows)
        if index in truth.random_outputs:
            found.append(f"`{port.name}` depends on random numbers, so only its shape was judged.")
        elif not values.size:
            found.append(f"`{port.name}` is empty, so these inputs could show no fault in it.")
        elif values.dtype.kind in "fc" and not np.isfinite(values).any():
            found.append(f"`{port.name}` is never finite, so these inputs could show no fault.")
        elif is_same or ((values == values[0]).all() and arrays[0].size > 1):
            found.append(f"`{port.name}` is constant, so these inputs could show no fault in it.")
        elif values.dtype.kind == "f" and np.isin(values, (0, 1, -1)).all():
            found.append(f"`{port.name}` is saturated, so these inputs could show few faults.")
    return found
