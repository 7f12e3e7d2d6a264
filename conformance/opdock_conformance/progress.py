"""What a worker is busy with, kept in a file that the parent can read after the worker's death.

A message for each case would wake the parent each time, which costs as much as a small case.
"""

import contextlib
import os
import pickle
import tempfile
import time
from collections.abc import Iterator

from opdock_conformance.messages import Progress

# The file has a stamp that differs each time, a byte for who is at work, and the last `Progress`.
_STAMP_BYTES = 8
_NO_STAMP = bytes(_STAMP_BYTES)
_KERNEL, _REFERENCE, _GRAPH = b"k", b"r", b"g"

_descriptor: int | None = None


def write_to(descriptor: int) -> None:
    """Make this process a worker. In any other, announcements go nowhere."""
    global _descriptor
    _descriptor = descriptor


def announce(progress: Progress) -> None:
    _write(_KERNEL, pickle.dumps(progress, pickle.HIGHEST_PROTOCOL))


def beat() -> None:
    """Start the time limit anew, for a case of many steps."""
    _write(_KERNEL)


def of_the_reference() -> contextlib.AbstractContextManager[None]:
    """Keep this time, and a death in it, from being blamed on the kernel."""
    return _work_of(_REFERENCE)


def of_the_graph() -> contextlib.AbstractContextManager[None]:
    """The same for TensorFlow's making of the graph that a runtime would get."""
    return _work_of(_GRAPH)


@contextlib.contextmanager
def _work_of(who: bytes) -> Iterator[None]:
    _write(who)
    try:
        yield
    finally:
        _write(_KERNEL)


def _write(*content: bytes) -> None:
    if _descriptor is not None:
        os.pwritev(_descriptor, [time.monotonic_ns().to_bytes(_STAMP_BYTES), *content], 0)


class ProgressFile:
    """The parent's side."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self.clear()

    def clear(self) -> None:
        os.ftruncate(self.descriptor, 0)
        os.pwrite(self.descriptor, _NO_STAMP, 0)
        self._last_stamp = _NO_STAMP

    def has_advanced(self) -> bool:
        """Whether the worker has written since the last time that this was asked."""
        before, self._last_stamp = self._last_stamp, os.pread(self.descriptor, _STAMP_BYTES, 0)
        return self._last_stamp != before

    @property
    def is_in_the_reference(self) -> bool:
        return os.pread(self.descriptor, 1, _STAMP_BYTES) == _REFERENCE

    @property
    def is_in_the_graph(self) -> bool:
        return os.pread(self.descriptor, 1, _STAMP_BYTES) == _GRAPH

    def read(self) -> Progress:
        """The last announcement, or an empty one."""
        content = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, _STAMP_BYTES + 1)
        try:
            progress: Progress = pickle.loads(content)
        except Exception:  # There was none, the worker died while it wrote, or a kernel wrote here.
            return Progress()
        return progress

    def close(self) -> None:
        self._file.close()
