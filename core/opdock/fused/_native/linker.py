"""Loads object files into this process."""

import ctypes
import functools
from typing import Any

import numba
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from opdock.fused import _machine


def target() -> str:
    """All that machine code depends on, apart from its source."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    options = numba.config.BOUNDSCHECK, numba.config.OPT, _machine.LANES
    return repr((numba.__version__, binding.llvm_version_info, processor, options))


@functools.cache
def define_symbols() -> None:
    """Tell LLVM the addresses of numba's run-time functions, TensorFlow's and our own."""
    rtsys.initialize(cpu_target.target_context)
    library = _machine.tensorflow_library()
    for symbol in _machine.KERNEL_SYMBOLS + _machine.VARIABLE_SYMBOLS:
        if function := getattr(library, symbol, None):
            binding.add_symbol(symbol, ctypes.cast(function, ctypes.c_void_p).value)
    binding.add_symbol(_machine.THREAD_COUNT_SYMBOL, ctypes.addressof(_machine.thread_count))
    keep_forever(_machine.thread_count)


def link(symbol: str, object_file: bytes) -> int:
    """The address of a function of the object file."""
    with global_compiler_lock:
        # An engine for each file, since numba's symbols are unique only within one process.
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        keep_forever(engine)
        return int(engine.get_function_address(symbol))


def keep_forever(value: Any) -> None:
    """Never free this: TensorFlow may run a kernel while Python shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
