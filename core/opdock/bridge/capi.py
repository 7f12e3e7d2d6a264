"""TensorFlow's kernel C API (tensorflow/c/kernels.h) in numpy's terms."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.bridge import layouts
from opdock.contracts.judging import Array
from opdock.errors import OpdockError
from opdock.runtime.tf_kernels import BRIDGED_PRIORITY

_P = c_void_p
_Create = CFUNCTYPE(_P, _P)
_Compute = CFUNCTYPE(None, _P, _P, _P)
_Shortcut = CFUNCTYPE(None, _P, _P)
_Copy = CFUNCTYPE(None, _P, _P, _P)

# Each function's result, then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "TF_NewStatus": (_P,),
    "TF_DeleteStatus": (None, _P),
    "TF_SetStatus": (None, _P, c_int, c_char_p),
    "TF_GetCode": (c_int, _P),
    "TF_Message": (c_char_p, _P),
    "TF_NewBuffer": (ctypes.POINTER(c_size_t),),
    "TF_GetSerializedConfigProto": (None, _P, _P, _P),
    "TF_DeleteBuffer": (None, _P),
    "TF_NewAsyncKernelBuilder": (_P, c_char_p, c_char_p, _Create, _Compute, _P),
    "TF_KernelBuilder_TypeConstraint": (None, _P, c_char_p, c_int, _P),
    "TF_KernelBuilder_Priority": (None, _P, c_int),
    "TF_RegisterKernelBuilder": (None, c_char_p, _P, _P),
    "TF_OpKernelConstruction_GetNodeDef": (ctypes.POINTER(c_size_t), _P, _P),
    "TF_OpKernelConstruction_Failure": (None, _P, _P),
    "TF_OpKernelContext_Failure": (None, _P, _P),
    "TF_RunAsyncOpKernelDoneCallback": (None, _P),
    "TF_GetInput": (None, _P, c_int, _P, _P),
    "TF_AllocateOutput": (_P, _P, c_int, c_int, _P, c_int, c_size_t, _P),
    "TF_DeleteTensor": (None, _P),
    "TF_TensorType": (c_int, _P),
    "TF_NumDims": (c_int, _P),
    "TF_Dim": (c_int64, _P, c_int),
    "TF_TensorData": (_P, _P),
    "TF_StringCopy": (None, _P, c_char_p, c_size_t),
    "TF_StringGetDataPointer": (_P, _P),
    "TF_StringGetSize": (c_size_t, _P),
}
_VARIABLE_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "TF_MaybeLockVariableInputMutexesInOrder": (
        (None, _P, c_bool, c_bool, _P, c_size_t, _Copy, _P, _P)
    ),
    "TF_GetInputTensorFromVariable": (None, _P, c_int, c_bool, c_bool, c_bool, _Copy, _P, _P),
    "TF_ReleaseVariableInputLockHolder": (None, _P),
}

_STRING_BYTES = 24
# One type for all sizes, since ctypes would make and cache a class for each.
_Memory = ctypes.c_char * sys.maxsize
_ADVICE = "`opdock port` rewrites a model so that it needs no new kernels"


@functools.cache
def library() -> Any:
    """The C functions. Raises if this TensorFlow lacks any but those for variables."""
    # Symbols are also looked up in what this library links to: libtensorflow_framework.
    name = "libtensorflow_cc.2.dylib" if sys.platform == "darwin" else "libtensorflow_cc.so.2"
    refusal = f"install: TensorFlow {tf.__version__} on {sys.platform} takes no kernels from Python"
    try:
        loaded = ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), name)))
    except OSError as error:
        raise OpdockError(f"{refusal}: {error}. {_ADVICE}") from None
    if missing := [symbol for symbol in _FUNCTIONS if not hasattr(loaded, symbol)]:
        raise OpdockError(f"{refusal}: it lacks the symbols {', '.join(missing)}. {_ADVICE}")
    if layouts.DONE_IS_BORROWED and sys.platform != "linux":
        raise OpdockError(f"{refusal}: that needs TensorFlow 2.22. {_ADVICE}")
    for symbol, (result, *arguments) in {**_FUNCTIONS, **_VARIABLE_FUNCTIONS}.items():
        if function := getattr(loaded, symbol, None):
            function.restype, function.argtypes = result, arguments
    return loaded


def reaches_variables() -> bool:
    return all(hasattr(library(), symbol) for symbol in _VARIABLE_FUNCTIONS)


def address_of(function: Any) -> int:
    return ctypes.cast(function, _P).value or 0


def compute_callback(compute: Callable[..., Any]) -> int:
    """The address of a C function that calls `compute(state, context, done)`."""
    return address_of(_immortal(_Compute, compute))


def register(op: str, types: Mapping[str, int], create: Callable[..., Any], compute: int) -> None:
    """Add a CPU kernel. `create` returns a `KernelState`, which the callback `compute` gets."""
    callbacks = _immortal(_Create, create), _Compute(compute)
    builder = library().TF_NewAsyncKernelBuilder(op.encode(), b"CPU", *callbacks, _libc().free)
    # Below TensorFlow's default, so that a kernel from a library loaded later is no conflict.
    library().TF_KernelBuilder_Priority(builder, BRIDGED_PRIORITY)
    for attr, dtype in types.items():
        _checked(library().TF_KernelBuilder_TypeConstraint, builder, attr.encode(), dtype)
    _checked(library().TF_RegisterKernelBuilder, b"opdock", builder)


def node_def(construction: int) -> bytes:
    buffer = _checked(library().TF_OpKernelConstruction_GetNodeDef, construction)
    serialized = ctypes.string_at(buffer[0], buffer[1])
    library().TF_DeleteBuffer(buffer)
    return serialized


def fail_construction(construction: int, code: int, message: str) -> None:
    _report(library().TF_OpKernelConstruction_Failure, construction, code, message)


class KernelState(ctypes.Structure):
    """What one kernel of TensorFlow's owns. It is C memory, so that freeing it needs no Python."""

    _fields_ = (("node_id", c_size_t), ("runs", c_int64), ("shortcut", c_size_t))
    runs: int
    _counting = threading.RLock()

    @classmethod
    def allocate(cls, node_id: int, shortcut: int) -> int:
        address: int | None = _libc().calloc(1, ctypes.sizeof(cls))
        if address is None:
            raise MemoryError
        state = cls.from_address(address)
        state.node_id, state.shortcut = node_id, shortcut
        return address

    def next_run(self) -> int:
        """Count a run, and give the number of earlier ones."""
        with self._counting:
            earlier = self.runs
            self.runs = earlier + 1
        return earlier


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.calloc.restype, libc.calloc.argtypes = _P, [c_size_t, c_size_t]
    return libc


class Context:
    """One run of one node. After `finish`, TensorFlow has freed all that this refers to."""

    def __init__(self, pointer: int, done: int) -> None:
        self._pointer = pointer
        self._done: Any = done

    @property
    def is_finished(self) -> bool:
        return self._done is None

    @property
    def is_cancelled(self) -> bool:
        return layouts.is_cancelled(self._pointer)

    def keep(self) -> None:
        """Make this usable after the callback that got it has returned."""
        if layouts.DONE_IS_BORROWED and isinstance(self._done, int):
            self._done = layouts.move_function(self._done)

    def input(self, index: int) -> Array:
        tensor = _P()
        _checked(library().TF_GetInput, self._pointer, index, byref(tensor))
        with _elements(tensor) as elements:
            if elements.dtype.itemsize != _STRING_BYTES:
                return elements.copy()
            strings = np.empty(elements.shape, object)
            strings.flat[:] = [_string_at(address) for address in _addresses(elements)]
            return strings

    def input_shape(self, index: int) -> tuple[int, ...]:
        tensor = _P()
        _checked(library().TF_GetInput, self._pointer, index, byref(tensor))
        with _elements(tensor) as elements:
            return elements.shape

    def intra_op_threads(self) -> int:
        """The setting of the Session that runs this node, or 0."""
        buffer = library().TF_NewBuffer()
        try:
            _checked(library().TF_GetSerializedConfigProto, self._pointer, buffer)
            config = tf.compat.v1.ConfigProto.FromString(ctypes.string_at(buffer[0], buffer[1]))
        finally:
            library().TF_DeleteBuffer(buffer)
        return int(config.intra_op_parallelism_threads)

    def run_shortcut(self, shortcut: int) -> None:
        """Run a fused kernel on this context, as the callback of `bridge.shortcut` does."""
        kernel = _Shortcut(c_size_t.from_address(shortcut).value)
        kernel(shortcut + ctypes.sizeof(c_size_t), self._pointer)

    def set_output(self, index: int, dtype: tf.DType, value: Array) -> None:
        shape = (c_int64 * value.ndim)(*value.shape)
        size = value.size * _STRING_BYTES if dtype == tf.string else value.nbytes
        layout = dtype.as_datatype_enum, shape, value.ndim, size
        tensor = _checked(library().TF_AllocateOutput, self._pointer, index, *layout)
        with _elements(tensor) as elements:
            if dtype != tf.string:
                np.copyto(elements, value, casting="no")
                return
            for address, string in zip(_addresses(elements), value.flat, strict=True):
                library().TF_StringCopy(address, string, len(string))

    @contextmanager
    def variable(self, index: int) -> Iterator[Array]:
        """The memory of the variable behind an input, locked and shared with no tensor."""
        api, lock, tensor = library(), _P(), _P()
        copy = _immortal(_Copy, _copy_tensor)
        locking = self._pointer, True, False, byref(c_int(index)), 1, copy, byref(lock)
        _checked(api.TF_MaybeLockVariableInputMutexesInOrder, *locking)
        try:
            # The next call would abort the process, and only the lock knows: it starts with a
            # std::vector of the variables that it found.
            begin, end = (_P * 2).from_address(lock.value or 0)
            if begin == end:
                message = f"the variable of input {index} is not initialised, or has been deleted"
                raise tf.errors.FailedPreconditionError(None, None, message)
            reading = self._pointer, index, True, False, False, copy, byref(tensor)
            _checked(api.TF_GetInputTensorFromVariable, *reading)
            with _elements(tensor) as elements:
                yield elements
        finally:
            api.TF_ReleaseVariableInputLockHolder(lock)

    def fail(self, code: int, message: str) -> None:
        if not self.is_finished:
            _report(library().TF_OpKernelContext_Failure, self._pointer, code, message)

    def finish(self) -> None:
        """Let the graph go on. Only the first call counts."""
        run_callback = library().TF_RunAsyncOpKernelDoneCallback
        done, self._done = self._done, None
        if isinstance(done, layouts.StdFunction):
            run_callback(ctypes.byref(done))
            layouts.destroy_function(done)
        elif done is not None:
            run_callback(done)


@functools.cache
def _immortal(signature: Any, function: Callable[..., Any]) -> Any:
    """A C pointer to the function that outlives this module, as TensorFlow's registry does."""
    pointer = signature(function)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pointer))
    return pointer


def _checked(function: Any, *arguments: Any) -> Any:
    """Call a function whose last argument is a status, and raise what that holds."""
    api = library()
    status = api.TF_NewStatus()
    try:
        result = function(*arguments, status)
        if code := api.TF_GetCode(status):
            message = api.TF_Message(status).decode(errors="replace")
            raise tf.errors.OpError(None, None, message, code)
        return result
    finally:
        api.TF_DeleteStatus(status)


def _report(failure: Any, target: int, code: int, message: str) -> None:
    api = library()
    status = api.TF_NewStatus()
    api.TF_SetStatus(status, code, message.replace("\0", r"\0").encode(errors="backslashreplace"))
    failure(target, status)
    api.TF_DeleteStatus(status)


@contextmanager
def _elements(tensor: Any) -> Iterator[Array]:
    """A view of a TF_Tensor, which is then deleted. Strings are opaque records."""
    api = library()
    try:
        dtype = tf.as_dtype(api.TF_TensorType(tensor))
        kind = f"V{_STRING_BYTES}" if dtype == tf.string else dtype.as_numpy_dtype
        shape = [api.TF_Dim(tensor, axis) for axis in range(api.TF_NumDims(tensor))]
        address = api.TF_TensorData(tensor)
        memory: Any = _Memory.from_address(address) if address else None
        yield np.ndarray(shape, kind, memory)
    finally:
        api.TF_DeleteTensor(tensor)


def _addresses(strings: Array) -> Sequence[int]:
    return range(strings.ctypes.data, strings.ctypes.data + strings.nbytes, _STRING_BYTES)


def _string_at(address: int) -> bytes:
    api = library()
    return ctypes.string_at(api.TF_StringGetDataPointer(address), api.TF_StringGetSize(address))


def _copy_tensor(context: int, source: int, target: int) -> None:
    with _elements(source) as old, _elements(target) as new:
        np.copyto(new, old)
