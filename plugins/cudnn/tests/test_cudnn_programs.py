"""Keras 2 programs under `opdock run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PROGRAM = Path(__file__).with_name("cudnn_keras_program.py")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "variables",
    [{}, pytest.param({"TF_USE_LEGACY_KERAS": "1"}, marks=pytest.mark.slow)],
    ids=["keras 3", "tf-keras"],
)
def test_a_program_imports_loads_and_trains_the_layers(tmp_path, variables):
    old = pytest.importorskip("tf_keras")
    from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM

    def build(lstm):
        return old.Sequential([old.layers.Bidirectional(lstm(2), input_shape=(5, 3))])

    model, plain = build(CuDNNLSTM), build(old.layers.LSTM)
    model.compile(old.optimizers.legacy.SGD(0.1), "mse", metrics=["mae"])
    model.save(tmp_path / "model.h5")
    (tmp_path / "model.json").write_text(model.to_json())
    plain.load_weights(tmp_path / "model.h5")
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).normal(size=(2, 5, 3)).astype("f"))

    command = [sys.executable, "-m", "opdock", "run", PROGRAM]
    environment = {**os.environ, **variables}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout, result.stderr
    seen = json.loads(result.stdout)
    np.testing.assert_allclose(seen["predictions"], [plain(x)] * 3, atol=1e-5)
    first, second = seen["losses"]
    assert first == pytest.approx(np.mean((plain(x) - 1) ** 2), abs=1e-5)
    assert second < first
    # Its last line asks for tf.contrib.
    assert result.returncode == 1
    assert "`opdock port" in result.stderr.splitlines()[-1]
