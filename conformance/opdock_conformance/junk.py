"""Workers fill new memory with junk, so that an output which is never written always shows."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

_BYTE = 191
ENVIRONMENT = {"MALLOC_PERTURB_": str(_BYTE), "MallocPreScribble": "1"}
"""For glibc and for macOS."""

_M_PERTURB = -6
_IS_WORKER = ENVIRONMENT.items() <= os.environ.items()
_GLIBC = ctypes.CDLL(None) if _IS_WORKER and platform.libc_ver()[0] == "glibc" else None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For numpy's work between a kernel's calls, which the filling slows. It does not nest."""
    _fill_with(0)
    try:
        yield
    finally:
        _fill_with(_BYTE)


def _fill_with(byte: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_PERTURB, byte)
