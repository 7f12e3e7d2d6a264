"""Keeps the end of what a worker prints, for the message of a crash."""

import os
import re
import threading

KEPT_BYTES = 2**16
SHOWN_CHARACTERS = 1200
_NOISE = ("opdock_conformance", "/opdock/", "<frozen", "Current thread 0x", "Stack (most")
_REPORT = re.compile(r"(ERROR|WARNING): \w+Sanitizer|\S+\] Check failed")
"""A sanitizer's report and a failed CHECK start with the cause, and go on with a long stack."""


class OutputTail:
    """Reads a pipe until it closes, and keeps only the end, however much a kernel prints."""

    def __init__(self, pipe: int) -> None:
        self._kept = bytearray()
        self._reader = threading.Thread(target=self._read, args=[pipe], daemon=True)
        self._reader.start()

    def clear(self) -> None:
        self._kept.clear()

    def text(self) -> str:
        """The last lines. Call it when the worker has ended."""
        self._reader.join(timeout=2)  # A daemon that a kernel started may hold the pipe open.
        return last_lines(bytes(self._kept))

    def _read(self, pipe: int) -> None:
        while chunk := os.read(pipe, KEPT_BYTES):
            self._kept.extend(chunk)
            del self._kept[:-KEPT_BYTES]
        os.close(pipe)


def last_lines(output: bytes) -> str:
    """The end of a process's output, without the stack frames outside the kernel's own code."""
    text = output.decode(errors="backslashreplace").partition("\nExtension modules:")[0]
    lines = [line for line in text.splitlines() if line and not any(n in line for n in _NOISE)]
    text = "\n".join(lines)
    if report := _REPORT.search(text):
        return text[report.start() :][:SHOWN_CHARACTERS]
    end = text[-SHOWN_CHARACTERS:]
    return end if end == text else end.split("\n", 1)[-1]  # Without the line that was cut.
