"""What the first call of a fused kernel costs, on a new machine and in a later process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from harness import Row, measured_once, show

PROGRAM = """
import json, time

marks = [time.perf_counter()]
import tensorflow as tf
marks.append(time.perf_counter())

from opdock_cudnn import CudnnRNN

state, params = tf.zeros([1, 1, 1]), tf.Variable(tf.zeros([16]))
inputs = dict(input=state, input_h=state, input_c=state, params=params)
CudnnRNN().using("portable").call(**inputs)
start = time.perf_counter()
with tf.GradientTape() as tape:
    output = CudnnRNN().using("fused").call(**inputs).output
middle = time.perf_counter()
tape.gradient(output, params)
print(json.dumps([marks[1] - marks[0], middle - start, time.perf_counter() - middle]))
"""


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        for when in ("with an empty cache", "in a later process"):
            printed = subprocess.check_output(
                [sys.executable, "-c", PROGRAM], env={**os.environ, "OPDOCK_CACHE_DIR": cache}
            )
            importing, forward, backward = json.loads(printed)
            for work, seconds in (("call", forward), ("gradient", backward)):
                yield measured_once(
                    f"First {work} of the fused CudnnRNN, {when}",
                    "importing TensorFlow",
                    seconds / importing,
                    f"{seconds:.1f} s",
                )


if __name__ == "__main__":
    show(rows())
