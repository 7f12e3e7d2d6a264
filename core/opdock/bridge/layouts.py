"""What the bridge reads from TensorFlow's C++ objects, since the C API has no call for it.

Each layout is used only with the versions whose headers it was taken from.
"""

import ctypes
import platform
import sys
from ctypes import CFUNCTYPE, c_bool, c_byte, c_int, c_void_p
from typing import Any

import tensorflow as tf
from packaging.version import Version

_VERSION = Version(tf.__version__).release[:2]

DONE_IS_BORROWED = _VERSION < (2, 22)
"""A kernel's `done` is a std::function on the caller's stack, and is gone when a worker ends."""

SEES_CANCELLATION = _VERSION == (2, 22) and (sys.platform, platform.machine()) == (
    "linux",
    "x86_64",
)


class StdFunction(ctypes.Structure):
    """libstdc++'s std::function."""

    _fields_ = (("state", c_void_p * 2), ("manager", c_void_p), ("invoker", c_void_p))


_Manager = CFUNCTYPE(c_bool, c_void_p, c_void_p, c_int)
_DESTROY = 3


def move_function(address: int) -> StdFunction:
    """Take over the std::function at this address, and leave an empty one there."""
    source = StdFunction.from_address(address)
    moved = StdFunction.from_buffer_copy(source)
    source.manager = None
    return moved


def destroy_function(function: StdFunction) -> None:
    _Manager(function.manager)(ctypes.byref(function), ctypes.byref(function), _DESTROY)


class _CancellationManager(ctypes.Structure):
    """The start of tsl::CancellationManager."""

    _fields_ = (("is_cancelling", c_bool), ("is_cancelled", c_bool))


class _Params(ctypes.Structure):
    """The start of tensorflow::OpKernelContext::Params."""

    _fields_ = (
        ("other_fields", c_byte * 168),
        ("cancellation_manager", ctypes.POINTER(_CancellationManager)),
    )


class _OpKernelContext(ctypes.Structure):
    """The start of tensorflow::OpKernelContext."""

    _fields_ = (("other_fields", c_byte * 24), ("params", ctypes.POINTER(_Params)))


def is_cancelled(context: int) -> bool:
    """Whether the step of a running node has timed out, failed elsewhere or lost its Session."""
    if not SEES_CANCELLATION:
        return False
    manager: Any = _OpKernelContext.from_address(context).params.contents.cancellation_manager
    return bool(manager) and bool(manager.contents.is_cancelling or manager.contents.is_cancelled)
