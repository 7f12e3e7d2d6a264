"""The process that starts workers, and ends them when the parent is gone.

With the start method "fork" it imports TensorFlow once, so that a new worker is ready in a moment.
`multiprocessing`'s own fork server is no use here: each of its workers imports the user's script
again, and it cannot be given an environment of its own.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import warnings
from importlib import metadata
from typing import NoReturn

import opdock

WORKER_MODULE = f"{__package__}.worker"
START_WORKER = b"start"


def main() -> NoReturn:
    """Answer requests until the parent closes the socket.

    `START_WORKER` comes with the worker's channel, output and progress file, and is answered with
    its process id. A process id asks to end that worker, and is answered with its exit code.
    """
    control, start_method = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    if start_method == "fork":
        import_tensorflow()
        _import_own_plugins()
    workers: set[int] = set()
    try:
        while True:
            request, descriptors, _, _ = socket.recv_fds(control, 32, 3)
            if not request:
                break
            if request == START_WORKER:
                answer = (
                    _fork(control, *descriptors) if start_method == "fork" else _spawn(*descriptors)
                )
                workers.add(answer)
            else:
                workers.remove(int(request))
                answer = _end(int(request))
            for descriptor in descriptors:
                os.close(descriptor)
            control.sendall(str(answer).encode())
    finally:
        for pid in workers:
            _end(pid)
    os._exit(0)  # Python's own clean-up of TensorFlow takes a second.


def import_tensorflow() -> None:
    """Import it with the rest of the worker's code, and keep the garbage collector off them."""
    gc.disable()  # The import is a fifth quicker without it.
    importlib.import_module(WORKER_MODULE)
    # Tracing makes many objects, and each full collection would walk all of TensorFlow's too.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


def run_worker(channel: int, progress_file: int) -> NoReturn:
    sys.modules[WORKER_MODULE].main(channel, progress_file)
    os._exit(1)


def _import_own_plugins() -> None:
    """Save each worker these imports. opdock's plugins start no runtime, as another's might."""
    entry_points = metadata.distribution("opdock").entry_points
    own = [name for name in opdock.installed_plugins() if name in entry_points.names]
    with warnings.catch_warnings(action="ignore"):  # The workers report a plugin that is broken.
        opdock.Registry(own).expected_failures()  # That needs their kernels too.
    gc.freeze()


def _fork(control: socket.socket, channel: int, output: int, progress_file: int) -> int:
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        control.close()
        os.dup2(output, sys.stdout.fileno())
        os.dup2(output, sys.stderr.fileno())
        run_worker(channel, progress_file)
    return pid


def _spawn(channel: int, output: int, progress_file: int) -> int:
    code = (
        f"import {__name__} as server; server.import_tensorflow(); "
        f"server.run_worker({channel}, {progress_file})"
    )
    for descriptor in (channel, progress_file):
        os.set_inheritable(descriptor, True)
    return os.posix_spawn(
        sys.executable,
        [sys.executable, "-P", "-u", "-c", code],
        os.environ,
        file_actions=[
            (os.POSIX_SPAWN_DUP2, output, sys.stdout.fileno()),
            (os.POSIX_SPAWN_DUP2, output, sys.stderr.fileno()),
            (os.POSIX_SPAWN_CLOSE, int(sys.argv[1])),
        ],
        setpgroup=0,
    )


def _end(pid: int) -> int:
    """Kill a worker with the processes that its kernels started, and give its exit code."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
