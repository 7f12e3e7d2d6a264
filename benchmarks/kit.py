"""How long the kit's commands take, with an empty cache of compiled kernels. Each must pass."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

from harness import Row, measured_once, show

OF_OPS = (["--plugin", "lstm"], [], ["--plugin", "standard"])
OF_CHAINS = [
    ["--chains", "1000", "--kernel", kernel]
    for kernel in ("native", "xla", "tflite", "onnxruntime")
]


def seconds_of(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments],
            env={**os.environ, "OPDOCK_CACHE_DIR": cache},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(arguments)} exited with {done.returncode}:\n{done.stdout}")
        return time.perf_counter() - start


def rows_of(commands: Sequence[Sequence[str]]) -> Iterator[Row]:
    importing = min(seconds_of("-c", "import tensorflow") for _ in range(2))
    for options in commands:
        seconds = seconds_of("-m", "opdock", "conform", *options)
        work = f"`{' '.join(['opdock conform', *options])}`"
        yield measured_once(work, "importing TensorFlow", seconds / importing, f"{seconds:.0f} s")


def ops() -> Iterator[Row]:
    return rows_of(OF_OPS)


def chains() -> Iterator[Row]:
    return rows_of(OF_CHAINS)


if __name__ == "__main__":
    show(ops())
    show(chains())
