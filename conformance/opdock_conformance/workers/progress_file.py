"""The case that a worker is running, kept where the parent can read it after the worker's death.

A message for each case would wake the parent each time, which costs as much as a small case.
"""

import os
import pickle
import tempfile
import time

from opdock_conformance.assignment import Progress

_STAMP_BYTES = 8
_NO_STAMP = bytes(_STAMP_BYTES)


def write_progress(descriptor: int, progress: Progress) -> None:
    """The worker's side. The stamp in front differs each time, which shows that it is alive."""
    stamp = time.monotonic_ns().to_bytes(_STAMP_BYTES)
    os.pwrite(descriptor, stamp + pickle.dumps(progress, pickle.HIGHEST_PROTOCOL), 0)


class ProgressFile:
    """The parent's side."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self.clear()

    def clear(self) -> None:
        os.pwrite(self.descriptor, _NO_STAMP, 0)
        self._last_stamp = _NO_STAMP

    def has_advanced(self) -> bool:
        """Whether a case has started since the last time that this was asked."""
        before, self._last_stamp = self._last_stamp, os.pread(self.descriptor, _STAMP_BYTES, 0)
        return self._last_stamp != before

    def read(self) -> Progress | None:
        """The last case that started, if one did."""
        content = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        if content.startswith(_NO_STAMP):
            return None
        try:
            progress: Progress = pickle.loads(content[_STAMP_BYTES:])
        except Exception:  # The worker died while it wrote, or a kernel wrote here.
            return None
        return progress

    def close(self) -> None:
        self._file.close()
