"""A fused kernel across processes: one cache for all, and a graph that another one saved."""

import os
import subprocess
import sys

import pytest

from opdock import fused

pytestmark = pytest.mark.skipif(bool(fused.unavailable()), reason="fused kernels are unavailable")

PROGRAM = """
import sys
from typing import Annotated

import tensorflow as tf

from opdock import Array, fused


@fused.kernel
def double(x: Annotated[Array, fused.Input("n")], y: Annotated[Array, fused.Output("n")]):
    for index in range(len(x)):
        y[index] = 2 * x[index]


action, folder = sys.argv[1:]
if action == "save":
    model = tf.Module()
    model.run = tf.function(lambda x: double(x=x).y, [tf.TensorSpec([None])], autograph=False)
    tf.saved_model.save(model, folder)
else:
    double.load()
    model = tf.saved_model.load(folder)
print(model.run([1.0, 2.0]).numpy().tolist())
"""


@pytest.mark.slow
def test_two_processes_fill_one_cache_and_a_third_loads_their_graph(tmp_path):
    program, cache = tmp_path / "program.py", tmp_path / "cache"
    program.write_text(PROGRAM)

    def start(action, folder):
        return subprocess.Popen(
            [sys.executable, program, action, tmp_path / folder],
            env=os.environ | {"OPDOCK_CACHE_DIR": str(cache)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def notices(process):
        output, errors = process.communicate(timeout=300)
        assert output == "[2.0, 4.0]\n", errors
        return errors.count("compiling double")

    writers = [start("save", "first"), start("save", "second")]
    assert sum(map(notices, writers)) >= 1
    assert [file.suffix for file in cache.iterdir()] == [".kernel"]
    assert notices(start("load", "first")) == 0
