"""Makes the registry's kernels TensorFlow's own. Importing this does not import TensorFlow."""

import threading

from opdock.errors import OpdockError
from opdock.registry.registry import Registry, default_registry

DEFAULT_WAIT = 10.0

_installing = threading.RLock()


def install(
    registry: Registry | None = None, *, gradients: bool = True, wait: float = DEFAULT_WAIT
) -> None:
    """Register a CPU kernel with TensorFlow wherever it has none and the registry has one.

    With `gradients`, also supply the gradients that TensorFlow lacks or gets wrong. `wait` is the
    most seconds that a node waits for another, as a Recv does for its Enqueue.

    Kernels stay for the life of the process. A later call adds those that are still missing,
    and its `gradients` and `wait` replace the earlier ones.
    """
    if not isinstance(registry, Registry | None):
        raise OpdockError(f"install: registry is {registry!r:.120}, expected an opdock.Registry")
    if not (isinstance(wait, int | float) and wait >= 0):
        raise OpdockError(f"install: wait is {wait!r:.120}, expected 0 or more seconds")

    from opdock.bridge import callbacks, derivatives  # Deferred: these load TensorFlow.

    registry = registry or default_registry()
    with _installing:
        callbacks.register_missing(registry, wait)
        derivatives.replace(registry if gradients else None)
