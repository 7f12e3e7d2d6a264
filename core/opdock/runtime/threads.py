"""How many threads one op may use."""

import functools
import os
import sys

_of_first_session = 0


def usable_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def intra_op_threads(of_session: int = 0) -> int:
    """As many as TensorFlow gives one of its own ops. A setting of 0 is "not set".

    As in TensorFlow, the first Session that sets a number sets it for the process.
    """
    from opdock.runtime import _tf_private

    global _of_first_session
    _of_first_session = _of_first_session or max(of_session, 0)
    from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    return (
        _of_first_session
        or (_fixed_setting() if _tf_private.has_runtime_started() else _setting())
        or (int(from_environment) if from_environment.isdecimal() else 0)
        or usable_cores()
    )


def _setting() -> int:
    import tensorflow as tf

    return int(tf.config.threading.get_intra_op_parallelism_threads())


# Asking takes longer than a small kernel, and the answer cannot change once the runtime runs.
_fixed_setting = functools.cache(_setting)
