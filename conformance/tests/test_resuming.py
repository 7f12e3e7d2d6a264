"""A resumed run keeps no pass that rests on other tolerances, weights or data."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from opdock_conformance import Report, Result
from opdock_conformance.messages import Setup
from opdock_conformance.options import Options
from opdock_conformance.parts.resuming import standing
from opdock_conformance.parts.settings import settings_of
from opdock_conformance.results import DeclaredTolerance, Task

LOOSE = DeclaredTolerance("MatMul", "float32", 0.5, 0.5)
TIGHT = DeclaredTolerance("Mat*", "*", 1e-7, 0)


@pytest.mark.parametrize(
    ("op", "check", "before", "now", "stands"),
    [
        ("MatMul", "values", [LOOSE], [LOOSE], True),
        ("MatMul", "values", [LOOSE], [], False),
        ("MatMul", "values", [LOOSE, TIGHT], [TIGHT, LOOSE], False),
        ("Abs", "values", [LOOSE], [], True),
        ("model", "values.model", [LOOSE], [LOOSE], True),
        ("model", "values.model", [LOOSE], [], False),
        ("chain", "values.chain", [LOOSE], [], False),
    ],
)
def test_a_pass_stands_only_under_the_same_tolerances(op, check, before, now, stands):
    place = {"kernel": "native", "backend": "cpu", "dtype": "float32", "device": "/CPU:0"}
    task = Task(id="one", plugin="", op=op, check=check, **place)
    results = [Result.of(task, "passed")]
    old = Report(environment={}, date="2026", results=results, tolerances=before)
    setup = Setup(Options(), tolerances=tuple(now))
    assert bool(standing(Path("old.json"), old, old, [task], setup)) == stands


@pytest.mark.parametrize(
    ("given", "graph", "weights"),
    [
        ("", "model.meta", "model.data-00000-of-00001"),
        ("model.meta", "model.meta", "model.data-00000-of-00001"),
        ("model.index", "model.index", "model.data-00000-of-00001"),
        ("checkpoint", "checkpoint", "model.data-00000-of-00001"),
        ("", "saved_model.pb", "variables/variables.data-00000-of-00001"),
        ("saved_model.pb", "saved_model.pb", "variables/variables.data-00000-of-00001"),
    ],
)
def test_other_weights_make_another_model(tmp_path, given, graph, weights):
    (tmp_path / "variables").mkdir()
    (tmp_path / graph).write_bytes(b"graph")
    options, found = Options(model=tmp_path / given), []
    for content in (b"one", b"other", b"one"):
        (tmp_path / weights).write_bytes(content)
        found.append(settings_of(options))
    assert found[0] == found[2] != found[1]


@pytest.mark.parametrize("wrapped", [np.array, tf.constant, lambda x: {"x": tf.constant(x)}])
def test_every_element_of_the_data_counts(tmp_path, wrapped):
    zeros = np.zeros(5000)
    other = np.where(np.arange(5000) == 2500, 1.0, 0.0)
    found = [settings_of(Options(model=tmp_path, data=wrapped(x))) for x in (zeros, other, zeros)]
    assert found[0] == found[2] != found[1]
