"""`parallel`, on threads that live for one call.

With no pool and no shared state, any number of callers can be inside at once, and a forked process
has nothing to repair. Starting a thread takes some tens of microseconds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from opdock.fused import _language
from opdock.fused._language import jit, threads
from opdock.fused._machine import THREAD_COUNT_SYMBOL
from opdock.fused._native.cores import CORE_SET_WORDS, allow_cores, start_thread
from opdock.fused._native.failures import as_c_function, call_c_function, fail_with
from opdock.fused._native.memory import (
    ADDRESS,
    C_INT,
    c_function,
    calloc,
    free,
    on_stack,
    read_word,
    stack_words,
    take_ticket,
    write_word,
)
from opdock.fused._native.primitives import INT64, primitive

MAX_THREADS = 256

# A new thread gets an offer, which is on the heap since the thread may start after the call has
# ended. Its first word is its own address, so that it serves as the arguments of `_help`.
_SELF, _CLAIM, _WORK, _POINTER, _CORES = range(5)
_OFFER_WORDS = _CORES + CORE_SET_WORDS

_pthread_detach = c_function("pthread_detach", C_INT, ADDRESS)
_pthread_join = c_function("pthread_join", C_INT, ADDRESS, ADDRESS)


@primitive(_language.threads)
def _threads() -> Any:
    def emit(context: Any, builder: Any, values: Any) -> Any:
        module = builder.module
        if THREAD_COUNT_SYMBOL not in module.globals:
            ir.GlobalVariable(module, INT64, THREAD_COUNT_SYMBOL)
        return builder.load(module.globals[THREAD_COUNT_SYMBOL])

    return types.int64, emit


def parallel(task: Callable[..., None], count: int, arguments: tuple[Any, ...]) -> Any:
    work, pointer = as_c_function(_take_tasks, (task, on_stack(0), count, arguments))
    fail_with(_run_on_threads(work, pointer, min(threads(), count)))
    return arguments  # Until here their arrays must not be freed.


@jit
def _take_tasks(
    task: Callable[..., None], next_index: int, count: int, arguments: tuple[Any, ...]
) -> None:
    index = take_ticket(next_index)
    while index < count:
        task(index, *arguments)
        index = take_ticket(next_index)


@jit
def _run_on_threads(work: int, pointer: int, count: int) -> int:
    """Call the C function on up to `count` threads, this one included. Returns a failure, or 0."""
    handles, offers, result = stack_words(MAX_THREADS), stack_words(MAX_THREADS), on_stack(0)
    start = as_c_function(_help, (result,))[0]
    started = 0
    for _ in range(min(count, MAX_THREADS) - 1):
        offer = calloc(_OFFER_WORDS, 8)
        if offer == 0:
            break
        write_word(offer, _SELF, offer)
        write_word(offer, _WORK, work)
        write_word(offer, _POINTER, pointer)
        if not start_thread(handles + 8 * started, start, offer, offer + 8 * _CORES):
            free(offer)
            break
        write_word(offers, started, offer)
        started += 1

    failure: int = call_c_function(work, pointer)
    for thread in range(started):
        offer = read_word(offers, thread)
        if take_ticket(offer + 8 * _CLAIM) == 0:
            # All tasks are taken and this thread has yet to get a core, so it is not waited for.
            _pthread_detach(read_word(handles, thread))
            continue
        _pthread_join(read_word(handles, thread), result)
        free(offer)
        if failure:
            free(read_word(result, 0))
        else:
            failure = read_word(result, 0)
    return failure


@jit
def _help(offer: int) -> None:
    """Do the offered work, unless the caller has withdrawn it. Then this frees the offer."""
    if take_ticket(offer + 8 * _CLAIM) == 0:
        allow_cores(offer + 8 * _CORES)
        fail_with(call_c_function(read_word(offer, _WORK), read_word(offer, _POINTER)))
    else:
        free(offer)
