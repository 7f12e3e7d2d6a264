"""Which core an op runs as. On a TPU that is its device; Recv and Send have no attribute for it."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from opdock import SchemaError
from opdock_tpu_embedding.config import Config

_chosen: ContextVar[int | None] = ContextVar("tpu_embedding_core", default=None)


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """A context in which this thread's emulated ops run as that core, counted over all hosts.

    A graph keeps the core that it was traced with, so enter this inside a `tf.function`.
    """
    token = _chosen.set(operator.index(core))
    try:
        yield
    finally:
        _chosen.reset(token)


@dataclass(frozen=True)
class Caller:
    """Where an op was called or traced. A graph runs it later, on a thread that cannot tell."""

    device: str
    chosen_core: int | None
    replica: int
    """The strategy's replica, or else the device's index."""
    in_run: bool
    """Whether it was called inside `strategy.run`."""

    @classmethod
    def current(cls) -> "Caller":
        import tensorflow as tf  # Deferred: the package exports `on_core` without TensorFlow.

        from opdock_tpu_embedding._tf_private import eager_context

        device = eager_context().device_name if tf.executing_eagerly() else tf.no_op().device
        context = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
        replica = tf.get_static_value(context.replica_id_in_sync_group) if context else None
        if replica is None:
            replica = tf.DeviceSpec.from_string(device).device_index or 0
        return cls(device, _chosen.get(), int(replica), in_run=context is not None)

    def core(self, config: Config) -> int:
        if self.chosen_core is None:
            return self.replica * config.cores_per_replica % config.cores
        if not 0 <= self.chosen_core < config.cores:
            raise SchemaError(
                f"on_core chose core {self.chosen_core}, expected 0 to {config.cores - 1} "
                f"as the config's num_tensor_cores is {config.cores}"
            )
        return self.chosen_core

    def core_at(self, config: Config, device_ordinal: int) -> int:
        """The core that an Enqueue op feeds. Only `on_core` can say which host the op is on."""
        if device_ordinal == -1:
            return self.core(config)
        first, count = 0, config.cores
        if self.chosen_core is not None:
            per_host = -(-config.cores // config.hosts)
            first = self.core(config) // per_host * per_host
            count = min(per_host, config.cores - first)
        if not 0 <= device_ordinal < count:
            raise SchemaError(
                f"device_ordinal is {device_ordinal}, expected 0 to {count - 1}, "
                "or -1 for the core that the op runs as"
            )
        return first + device_ordinal
