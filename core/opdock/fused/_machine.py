"""What this machine offers compiled kernels: its vector width, its threads and the libraries."""

import ctypes
import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from opdock.errors import OpdockError

KERNEL_SYMBOLS = (
    "TF_AllocateOutput",
    "TF_AllocateTensor",
    "TF_DataTypeSize",
    "TF_DeleteStatus",
    "TF_DeleteTensor",
    "TF_Dim",
    "TF_GetCode",
    "TF_GetInput",
    "TF_Message",
    "TF_NewKernelBuilder",
    "TF_NewOpDefinitionBuilder",
    "TF_NewStatus",
    "TF_NumDims",
    "TF_OpKernelContext_Failure",
    "TF_RegisterKernelBuilder",
    "TF_RegisterOpDefinition",
    "TF_SetStatus",
    "TF_ShapeInferenceContextSetUnknownShape",
    "TF_TensorByteSize",
    "TF_TensorData",
    "TF_TensorElementCount",
    "TF_TensorType",
)
VARIABLE_SYMBOLS = (
    "TF_GetInputTensorFromVariable",
    "TF_MaybeLockVariableInputMutexesInOrder",
    "TF_ReleaseVariableInputLockHolder",
)

THREAD_COUNT_SYMBOL = "opdock_fused_threads"
thread_count = ctypes.c_int64(1)
"""Compiled code reads this under the name `THREAD_COUNT_SYMBOL`."""
_session_threads = 0


def _lanes() -> int:
    if chosen := os.environ.get("OPDOCK_FUSED_LANES"):
        if chosen not in ("4", "8", "16"):
            raise OpdockError(f"OPDOCK_FUSED_LANES is {chosen!r}, expected 4, 8 or 16")
        return int(chosen)
    try:
        from llvmlite import binding

        features = binding.get_host_cpu_features()
    except (ImportError, OSError, RuntimeError):
        return 4  # `unavailable` tells of a library that does not load.
    if features.get("avx512f"):
        return 16
    return 8 if features.get("avx") else 4


LANES = _lanes()
"""The number of float32 elements in a vector."""


def unavailable(*, variables: bool = False) -> str | None:
    """Say why fused kernels cannot run in this process, or return None if they can.

    With `variables`, the answer is for kernels that update variables. This loads numba.
    """
    return _numba_problem() or _tensorflow_problem(variables)


@functools.cache
def tensorflow_library() -> Any:
    """TensorFlow's C API. Symbols are also found in the framework library, which this links to."""
    import tensorflow as tf

    name = "libtensorflow_cc.2.dylib" if sys.platform == "darwin" else "libtensorflow_cc.so.2"
    return ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), name)))


def use_intra_op_threads(of_session: int = 0) -> None:
    """Give compiled code as many threads as TensorFlow gives one op. 0 means "not set".

    As in TensorFlow, the first Session that sets a number sets it for the process.
    """
    import tensorflow as tf

    global _session_threads
    _session_threads = _session_threads or max(of_session, 0)
    from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    thread_count.value = (
        _session_threads
        or tf.config.threading.get_intra_op_parallelism_threads()
        or (int(from_environment) if from_environment.isdecimal() else 0)
        or _usable_cores()
    )


def _usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _numba_problem() -> str | None:
    try:
        numba = importlib.import_module("numba")
    except (ImportError, OSError) as error:
        return f"numba cannot be loaded: {error}"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None


@functools.cache
def _tensorflow_problem(variables: bool) -> str | None:
    import tensorflow as tf

    try:
        library = tensorflow_library()
    except OSError as error:
        return f"the C API of TensorFlow {tf.__version__} cannot be loaded: {error}"
    needed = KERNEL_SYMBOLS + VARIABLE_SYMBOLS if variables else KERNEL_SYMBOLS
    if missing := [symbol for symbol in needed if not hasattr(library, symbol)]:
        return f"TensorFlow {tf.__version__} lacks the symbols {', '.join(missing)}"
    return None
