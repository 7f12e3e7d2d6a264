"""The parent's view of the fork server and of one worker."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing import Pipe
from typing import IO, Any

import psutil

from opdock_conformance.options import Options
from opdock_conformance.results import UsageError

LOG_TAIL = 1200
# With the collector off, TensorFlow's import is a fifth quicker. The server turns it on again.
_START = f"import gc; gc.disable(); from {__package__}.server import main; main()"
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # New memory is filled with junk, so that an output which is never written always shows.
    "MALLOC_PERTURB_": "191",
    "MallocPreScribble": "1",
}


class ForkServer:
    def __init__(self) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("the conformance kit needs fork: use Linux, macOS or WSL")
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the parent alone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
                env={**os.environ, **_ENVIRONMENT},
            )

    def fork(self, channel: int, log: int) -> int:
        return self._ask(b"fork", [channel, log])

    def reap(self, pid: int) -> int:
        return self._ask(str(pid).encode(), [])

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control.close()
        self._log.close()

    def _ask(self, message: bytes, descriptors: list[int]) -> int:
        try:
            socket.send_fds(self._control, [message], descriptors)
            return int(self._control.recv(32))
        except (OSError, ValueError):
            raise UsageError(f"the kit's workers cannot start: {_tail(self._log)}") from None


class Worker:
    def __init__(self, server: ForkServer, pickled_plugins: bytes | None, options: Options) -> None:
        self._server, self._options = server, options
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with theirs:
            self._process = psutil.Process(server.fork(theirs.fileno(), self._log.fileno()))
        self._heard = time.monotonic()
        self._is_ready = False
        self.send((sys.path, pickled_plugins, options))

    def send(self, request: object) -> None:
        self._log.truncate(0)
        self._heard = time.monotonic()
        with contextlib.suppress(OSError):  # If it has died, `receive` says so.
            self.connection.send(request)

    def receive(self) -> Any:
        """Raises `EOFError` if the worker has died."""
        try:
            message = self.connection.recv()
        except OSError as error:
            raise EOFError from error
        self._heard, self._is_ready = time.monotonic(), True
        return message

    def overrun(self) -> str | None:
        """The limit that the worker has passed, if any."""
        # Loading the plugins is no part of the first case.
        timeout = self._options.timeout if self._is_ready else max(self._options.timeout, 120)
        if time.monotonic() - self._heard > timeout:
            return f"it hung: one case took more than {timeout:g} s"
        with contextlib.suppress(psutil.Error):
            if self._process.memory_info().rss > self._options.memory * 2**30:
                return (
                    f"it ran out of memory: the process took more than {self._options.memory:g} GiB"
                )
        return None

    def end(self, cause: str | None = None) -> str:
        """Stop the worker if it still runs, and say how it ended."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        code = self._server.reap(self._process.pid)
        how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        output = _tail(self._log)
        self.close()
        return cause or f"the process died with {how}\n{output}".strip()

    def close(self) -> None:
        self.connection.close()
        self._log.close()


def _tail(log: IO[bytes]) -> str:
    """The end of a log, less the stack frames outside the kernel's own code."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - 2**16))
    text = log.read().decode(errors="replace").partition("\nExtension modules:")[0]
    noise = ("opdock_conformance", "/opdock/", "<frozen", "Current thread 0x", "Stack (most")
    lines = [line for line in text.splitlines() if line and not any(n in line for n in noise)]
    return "\n".join(lines)[-LOG_TAIL:]
