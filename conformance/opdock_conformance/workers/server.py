"""The fork server. It imports TensorFlow once, so that a dead worker is replaced in a moment."""

import faulthandler
import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from opdock import OpdockError, Registry, default_registry
from opdock_conformance import devices
from opdock_conformance.judge import Judge
from opdock_conformance.planning import plan


def serve(control: socket.socket) -> NoReturn:
    """Two descriptors ask for a new worker, and a process id for how that worker ended."""
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 32, 2)
            if not descriptors:
                answer = os.waitstatus_to_exitcode(os.waitpid(int(message), 0)[1])
            elif (answer := os.fork()) == 0:
                control.close()
                _work(*descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            control.sendall(str(answer).encode())
    finally:
        # The parent is gone, however it went. This process leads its own group.
        os.killpg(os.getpid(), signal.SIGKILL)


def _work(channel: int, log: int) -> NoReturn:
    try:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        faulthandler.enable(all_threads=False)
        _answer(Connection(channel))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _answer(parent: Connection) -> None:
    sys.path[:], pickled_plugins, options = parent.recv()
    devices.configure()
    # Plugins load only now: one that starts TensorFlow's runtime must not do so before the fork.
    registry = Registry(pickle.loads(pickled_plugins)) if pickled_plugins else default_registry()
    judge = Judge(registry, options, announce=parent.send)
    while True:
        request = parent.recv()
        try:
            parent.send(plan(registry, options) if request is None else judge.judge(*request))
        except OpdockError as error:
            parent.send(error)


def main() -> NoReturn:
    # Tracing makes many objects, and each full collection would walk all of TensorFlow's too.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    serve(socket.socket(fileno=int(sys.argv[1])))
