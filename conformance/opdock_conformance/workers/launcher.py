"""The parent's side of `server.py`: asks it to start and end workers."""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping

from opdock_conformance import junk
from opdock_conformance.environment import device_plugins
from opdock_conformance.errors import UsageError
from opdock_conformance.options import StartMethod
from opdock_conformance.workers import server
from opdock_conformance.workers.output import last_lines

_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2"}
# For these the user's own values win.
_DEFAULT_ENVIRONMENT = {
    # A fused kernel's wrong index raises, and does not corrupt memory. This code is cached apart.
    "NUMBA_BOUNDSCHECK": "1",
    # The workers fill the cores already, and numpy's idle threads would spin on them.
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would give each large case's memory back to the system, and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}


class Launcher:
    """Owns a server process. Get one from `acquire`, and give it back with `release`."""

    def __init__(self, start_method: StartMethod, environment: Mapping[str, str]) -> None:
        self.start_method, self.environment = start_method, environment
        self._owner = os.getpid()
        self._is_waiting = False
        self._control, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        code = f"from {server.__name__} import main; main()"
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the parent alone.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", code, str(theirs.fileno()), start_method],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
                env=environment,
            )
        self._has_started = False

    @property
    def is_usable(self) -> bool:
        """False once the server has died or a request was interrupted, and in a forked child."""
        return self._owner == os.getpid() and not self._is_waiting and self._process.poll() is None

    def start_worker(self, channel: int, output: int, progress_file: int) -> int:
        """Gives the worker's process id."""
        return self._ask(server.START_WORKER, [channel, output, progress_file])

    def end_worker(self, pid: int) -> int:
        """Gives the worker's exit code, which is negative for a signal."""
        return self._ask(str(pid).encode(), [])

    def close(self) -> None:
        """End the server, which ends the workers that are left."""
        if self._owner != os.getpid():
            return
        self._control.shutdown(socket.SHUT_RDWR)
        if not self._has_started:  # It is still importing TensorFlow.
            self._process.kill()
        self._process.wait()
        self._control.close()
        self._log.close()

    def _ask(self, request: bytes, descriptors: list[int]) -> int:
        self._is_waiting = True
        try:
            socket.send_fds(self._control, [request], descriptors)
            answer = int(self._control.recv(32))
        except (OSError, ValueError):
            self._log.seek(0)
            raise UsageError(
                f"the kit's workers cannot start: {last_lines(self._log.read())}"
            ) from None
        self._is_waiting, self._has_started = False, True
        return answer


# The last run's launcher. It saves the next run in this process the import of TensorFlow.
_idle: list[Launcher] = []
_idle_lock = threading.Lock()


def acquire(start_method: StartMethod, is_timed: bool = False) -> Launcher:
    """A launcher whose workers get this process's present environment variables.

    Timed workers get none of those that change how fast a kernel runs.
    """
    if os.name != "posix":
        raise UsageError("the conformance kit needs Linux, macOS or WSL")
    if start_method == "auto":
        # Importing TensorFlow starts its device plugins, and few drivers survive a fork.
        start_method = "spawn" if sys.platform == "darwin" or device_plugins() else "fork"
    environment = {**os.environ, **_QUIET}
    if not is_timed:
        environment = {**_DEFAULT_ENVIRONMENT, **environment, **junk.ENVIRONMENT}
    environment.pop("PYTEST_CURRENT_TEST", None)  # It changes with each test.
    with _idle_lock:
        last = _idle.pop() if _idle else None
    if (
        last
        and last.is_usable
        and (last.start_method, last.environment) == (start_method, environment)
    ):
        return last
    if last:
        last.close()
    return Launcher(start_method, environment)


def release(launcher: Launcher) -> None:
    with _idle_lock:
        if launcher.is_usable and not _idle:
            _idle.append(launcher)
            return
    launcher.close()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
