"""Starts a thread on another core than its creator's.

Linux often queues a new thread behind its creator, even while another core is idle. The thread then
starts about a millisecond late, which is as long as many calls take.
"""

import sys

from opdock.fused._language import jit
from opdock.fused._native.memory import (
    ADDRESS,
    C_INT,
    c_function,
    read_word,
    stack_words,
    write_word,
)

CORE_SET_WORDS = 16
"""The size of C's `cpu_set_t`, which has a bit for each of 1,024 cores."""
_CORE_SET_BYTES = 8 * CORE_SET_WORDS
_ATTRIBUTE_WORDS = 16
"""More than any `pthread_attr_t`."""

_pthread_create = c_function("pthread_create", C_INT, ADDRESS, ADDRESS, ADDRESS, ADDRESS)

if sys.platform == "linux":
    _this_core = c_function("sched_getcpu", C_INT)
    _get_cores = c_function("sched_getaffinity", C_INT, C_INT, ADDRESS, ADDRESS)
    _set_cores = c_function("sched_setaffinity", C_INT, C_INT, ADDRESS, ADDRESS)
    _init_attributes = c_function("pthread_attr_init", C_INT, ADDRESS)
    _set_first_cores = c_function("pthread_attr_setaffinity_np", C_INT, ADDRESS, ADDRESS, ADDRESS)
    _destroy_attributes = c_function("pthread_attr_destroy", C_INT, ADDRESS)

    @jit
    def start_thread(handle: int, function: int, argument: int, cores: int) -> bool:
        """Whether the thread has started. `cores`, a zeroed set, gets the cores that it may use."""
        attributes, others = stack_words(_ATTRIBUTE_WORDS), stack_words(CORE_SET_WORDS)
        _get_cores(0, _CORE_SET_BYTES, cores)
        here, has_others = _this_core(), False
        for word in range(CORE_SET_WORDS):
            own_bit = 1 << (here % 64) if word == here // 64 else 0
            write_word(others, word, read_word(cores, word) & ~own_bit)
            has_others |= read_word(others, word) != 0
        _init_attributes(attributes)
        if has_others:
            _set_first_cores(attributes, _CORE_SET_BYTES, others)
        error: int = _pthread_create(handle, attributes, function, argument)
        _destroy_attributes(attributes)
        return error == 0

    @jit
    def allow_cores(cores: int) -> None:
        """Called by the new thread, so that from then on the system may move it anywhere."""
        _set_cores(0, _CORE_SET_BYTES, cores)

else:

    @jit
    def start_thread(handle: int, function: int, argument: int, cores: int) -> bool:
        error: int = _pthread_create(handle, 0, function, argument)
        return error == 0

    @jit
    def allow_cores(cores: int) -> None:
        pass
