"""Replays what tools/record_cudnn.py stored, against the reference and the portable kernel."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from opdock import ops
from opdock_cudnn import reference

RECORDER = Path(__file__).parents[1] / "tools" / "record_cudnn.py"
RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.npz"))
TOLERANCES = {"float32": 2e-5, "float64": 1e-9}
INPUTS = ("input", "input_h", "input_c", "params")
OUTPUTS = ("output", "output_h", "output_c")


def load(path):
    with np.load(path) as file:
        return json.loads(file["about"].item()), dict(file)


def replay(about, arrays):
    for index, case in enumerate(about["cases"]):
        prefix = f"{index}/"
        recorded = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        for source, results in compute(case, recorded).items():
            for name in recorded.keys() & results.keys():
                tolerance, where = TOLERANCES[case["dtype"]], f"{name} by {source} for {case}"
                np.testing.assert_allclose(
                    results[name], recorded[name], tolerance, tolerance, False, where
                )


def compute(case, recorded):
    absent = np.zeros((), case["dtype"])
    attrs = {name: case[name] for name in ("rnn_mode", "direction", "num_proj")}
    inputs = {name: recorded.get(name, absent) for name in INPUTS}
    inputs["sequence_lengths"] = np.int32(case["lengths"])
    upstream = {f"{name}_backprop": recorded.get(f"{name}_backprop", absent) for name in OUTPUTS}

    outputs = ops.CudnnRNNV3(**attrs).using("portable").call(**inputs)._asdict()
    backprop = ops.CudnnRNNBackpropV3(**attrs).using("portable")
    grads = backprop.call(**inputs, **outputs, **upstream)._asdict()

    call = {**inputs, **attrs, **upstream, "input_mode": "linear_input", "dropout": 0.0}
    expected = (*reference.forward(is_training=True, **call)[:3], *reference.backprop(**call))
    return {
        "the portable kernel": {**outputs, **grads},
        "the reference": dict(zip((*OUTPUTS, *grads), expected, strict=True)),
    }


def run_recorder(monkeypatch, *arguments):
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "argv", [RECORDER.name, *map(str, arguments)])
    runpy.run_path(str(RECORDER), run_name="__main__")


@pytest.mark.parametrize("path", RECORDINGS or [None], ids=lambda path: path and path.stem)
def test_real_cudnn(path):
    if path is None:
        pytest.skip("no recording from a GPU is committed yet; see docs/cudnn.md")
    about, arrays = load(path)
    assert about["gpu"] and about["cudnn"], "only a recording from a GPU may be committed"
    replay(about, arrays)


def test_a_rehearsal_replays_and_a_buffer_in_another_order_does_not(monkeypatch, tmp_path):
    run_recorder(monkeypatch, tmp_path / "cpu.npz", "--rehearse")
    about, arrays = load(tmp_path / "cpu.npz")
    assert about["gpu"] is None and len(about["cases"]) == 10
    replay(about, arrays)

    arrays["0/params"][:48] = np.roll(arrays["0/params"][:48], 24)  # Swaps W of the gates i and f.
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        replay(about, arrays)


def test_the_recorder_refuses_to_run_without_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        run_recorder(monkeypatch, tmp_path / "gpu.npz")
    assert "no CUDA GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
