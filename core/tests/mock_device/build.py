"""Compiles the mock device, and prints the path of its library.

export TF_PLUGGABLE_DEVICE_LIBRARY_PATH=$(python core/tests/mock_device/build.py)
opdock conform --op BlockLSTM --device /GPU:0
OPDOCK_MOCK_TYPE=XPU opdock conform --op BlockLSTM --device /XPU:0
"""

import hashlib
import os
import subprocess
from pathlib import Path

import tensorflow as tf

SOURCE = Path(__file__).with_name("device.cc")
FOLDER = Path(__file__).parents[3] / "build"


def build(compiler="c++"):
    """The library for this TensorFlow. It is compiled again only if something has changed."""
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    flags += [f"-Wl,-rpath,{tf.sysconfig.get_lib()}", "-DNDEBUG", "-w", "-shared", "-fPIC"]
    key = hashlib.sha256(repr((SOURCE.read_bytes(), flags, tf.__version__)).encode()).hexdigest()
    library = FOLDER / f"mock_device_{key[:16]}.so"
    if not library.exists():
        FOLDER.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")  # Two test processes may build at once.
        subprocess.run([compiler, SOURCE, "-o", partial, *flags], check=True)
        partial.replace(library)
    return library


if __name__ == "__main__":
    print(build())
