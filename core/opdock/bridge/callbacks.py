"""What TensorFlow calls to make and to run a bridged node, and on which thread the work is done."""

import atexit
import contextvars
import functools
import sys
import threading
import time
from types import FrameType
from typing import Any

import tensorflow as tf

from opdock.bridge import capi, choice, failures, signals
from opdock.bridge.node import Node
from opdock.bridge.workers import Workers
from opdock.errors import NotReadyError
from opdock.registry.registry import Registry

_RETRY_SECONDS = (0.001, 0.05)
_EXITING = "opdock: Python is exiting"

_workers = Workers()
_wait = 0.0
_registries: dict[str, list[tuple[dict[str, int], Registry]]] = {}
"""By op, each registered kernel's type constraints and where its stand-ins are."""
_nodes: dict[bytes, Node] = {}
_nodes_by_id: dict[int, Node] = {}
"""Nodes are shared and never freed: TensorFlow deletes kernels even after Python has ended."""


class _Thread(threading.local):
    is_finishing = False


_thread = _Thread()


def register_missing(registry: Registry, wait: float) -> None:
    global _wait
    variables = capi.reaches_variables()
    _wait = wait
    _add_hooks()
    for op, types in choice.gaps(registry, variables):
        _registries.setdefault(op, []).append((types, registry))
        capi.register(op, types, _create, _compute)


def _create(pointer: int) -> int | None:
    try:
        node = _node(tf.compat.v1.NodeDef.FromString(capi.node_def(pointer)))
        node.check_not_running()
    except BaseException as error:
        if signals.is_from_handler(error):
            raise  # To `_rescue`, since this callback's result is taken for a key.
        capi.fail_construction(pointer, *failures.status(error))
        return None
    return id(node)


def _compute(key: int, pointer: int, done: int) -> None:
    run = _Run(key, pointer, done)
    try:
        # A Python thread may hold the GIL, as `import_graph_def` does, and no worker could run.
        # But a thread that is finishing another node would nest ever deeper in a loop.
        if sys._getframe().f_back and not _thread.is_finishing:
            with signals.Held(), _workers.busy():
                run.attempt()
        else:
            run.hand_over()
    except BaseException as error:
        run.abandon(error, sys._getframe().f_back)


def _node(node_def: Any) -> Node:
    attrs = {name: value for name, value in node_def.attr.items() if not name.startswith("_")}
    essence = tf.compat.v1.NodeDef(op=node_def.op, device=node_def.device, attr=attrs)
    registry = next(
        registry
        for types, registry in _registries[node_def.op]
        if all(attrs[name].type == dtype for name, dtype in types.items())
    )
    key = essence.SerializeToString(deterministic=True)
    node = _nodes.setdefault(key, Node(essence, registry))
    return _nodes_by_id.setdefault(id(node), node)


class _Run:
    """One run of a node. It ends with outputs or with an error, and is finished exactly once."""

    def __init__(self, key: int, pointer: int, done: int) -> None:
        self._key, self._context = key, capi.Context(pointer, done)
        self._start = time.monotonic()
        self._in_worker = threading.Lock()

    def attempt(self) -> None:
        if self._context.is_finished:  # A signal came while it was being handed over.
            return
        if _workers.is_closed and threading.current_thread() is not threading.main_thread():
            self._context.fail(tf.errors.CANCELLED, _EXITING)
        elif not self._has_ended():
            return
        _thread.is_finishing = True
        try:
            self._context.finish()
        finally:
            _thread.is_finishing = False

    def hand_over(self, delay: float = 0.0) -> None:
        self._context.keep()
        _workers.submit(functools.partial(contextvars.copy_context().run, self._resume), delay)

    def abandon(self, error: BaseException, caller: FrameType | None) -> None:
        with self._in_worker:  # Finishing frees what a worker may be reading.
            self._context.fail(*failures.status(error))
            self._context.finish()
        if signals.is_from_handler(error):
            signals.raise_on_return(error, caller)

    def _resume(self) -> None:
        with self._in_worker:
            self.attempt()

    def _has_ended(self) -> bool:
        try:
            _nodes_by_id[self._key].run(self._context)
        except NotReadyError as error:
            waited = time.monotonic() - self._start
            # A stateless node has nothing to wait for, and may be running under the GIL.
            if _nodes_by_id[self._key].is_stateful and waited < _wait:
                shortest, longest = _RETRY_SECONDS
                self.hand_over(min(max(waited / 4, shortest), longest))
                return False
            self._context.fail(tf.errors.DEADLINE_EXCEEDED, f"{error} (waited {waited:.1f} s)")
        except BaseException as error:
            if signals.is_from_handler(error):
                raise
            self._context.fail(*failures.status(error))
        return True


@functools.cache
def _add_hooks() -> None:
    atexit.register(_close)
    sys.unraisablehook = functools.partial(_rescue, sys.unraisablehook)


def _rescue(other_hook: Any, unraisable: Any) -> None:
    """End the node of a callback that a signal handler stopped before its `try` was reached."""
    frame = unraisable.exc_traceback and unraisable.exc_traceback.tb_frame
    error, arguments = unraisable.exc_value, frame.f_locals if frame else {}
    if frame and frame.f_code is _create.__code__:
        capi.fail_construction(arguments["pointer"], *failures.status(error))
        signals.raise_on_return(error, frame.f_back)
    elif frame and frame.f_code is _compute.__code__ and "run" not in arguments:
        _Run(arguments["key"], arguments["pointer"], arguments["done"]).abandon(error, frame.f_back)
    else:
        other_hook(unraisable)


def _close() -> None:
    """Cancel the nodes that are still to run. The daemon threads that wanted them end quietly."""
    other_hook = threading.excepthook

    def unless_cancelled(failure: threading.ExceptHookArgs) -> None:
        if _EXITING not in str(failure.exc_value):
            other_hook(failure)

    threading.excepthook = unless_cancelled
    _workers.close()
