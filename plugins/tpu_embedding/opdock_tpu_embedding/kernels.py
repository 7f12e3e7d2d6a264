"""The `emulated` kernels. Each hands its inputs to the engine, now or when its graph runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from opdock_tpu_embedding import devices
from opdock_tpu_embedding.algorithms import ALL_SLOTS, WITH_OWN_OPS, Algorithm
from opdock_tpu_embedding.config import Config, check_count
from opdock_tpu_embedding.config_reading import parse_config, serialize
from opdock_tpu_embedding.cores import Caller
from opdock_tpu_embedding.emulator import Emulator
from opdock_tpu_embedding.engine import batches
from opdock_tpu_embedding.engine.configured import CoreBatch
from opdock_tpu_embedding.launch import Tensors, on_engine

Done: TypeAlias = tf.Operation | None
"""What an op with no outputs returns: its node in a graph, and None eagerly."""

_NOTHING = np.zeros(0)


def _tensors(values: Sequence[Any], dtype: tf.DType | None = None) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(value, dtype) for value in values]


def _shaped(tensors: Tensors, shapes: Sequence[Sequence[int | None]]) -> list[tf.Tensor]:
    for tensor, shape in zip(tensors, shapes, strict=True):
        tensor.set_shape(shape)
    return list(tensors)


def _optional(config: object) -> Config | None:
    return parse_config(config) if config is not None and serialize(config) else None


def configure(*, config: bytes) -> Done:
    parsed = parse_config(config)
    return on_engine(
        "ConfigureTPUEmbedding", lambda emulator, _: emulator.configure(parsed, devices.host_cpu())
    )


def is_initialized(*, config: bytes = b"") -> tf.Tensor:
    def action(emulator: Emulator, _: Caller) -> Tensors:
        return [tf.constant(emulator.is_configured)]

    return _shaped(on_engine("IsTPUEmbeddingInitialized", action, (), [tf.bool]), [()])[0]


def load_kernel(algorithm: Algorithm) -> Callable[..., Done]:
    def load(
        *,
        num_shards: int,
        shard_id: int,
        table_id: int = -1,
        table_name: str = "",
        config: bytes | None = None,
        **slots: tf.Tensor,
    ) -> Done:
        parsed = _optional(config)

        def action(emulator: Emulator, caller: Caller, *values: tf.Tensor) -> None:
            engine = emulator.engine(parsed)
            engine.config.check_shard(num_shards, shard_id)
            position = engine.config.find_table(table_id, table_name, algorithm)
            engine.load(caller, position, shard_id, values)

        values = _tensors([slots[name] for name in algorithm.slots], tf.float32)
        return on_engine(f"LoadTPUEmbedding{algorithm.title}Parameters", action, values)

    return load


def retrieve_kernel(algorithm: Algorithm) -> Callable[..., Any]:
    def retrieve(
        *,
        num_shards: int,
        shard_id: int,
        table_id: int = -1,
        table_name: str = "",
        config: bytes | None = None,
    ) -> Any:
        parsed, count = _optional(config), len(algorithm.slots)

        def action(emulator: Emulator, _: Caller) -> Tensors:
            engine = emulator.engine(parsed)
            engine.config.check_shard(num_shards, shard_id)
            position = engine.config.find_table(table_id, table_name, algorithm)
            return engine.retrieve(position, shard_id)

        op = f"RetrieveTPUEmbedding{algorithm.title}Parameters"
        slots = _shaped(on_engine(op, action, (), [tf.float32] * count), [(None, None)] * count)
        return tuple(slots) if count > 1 else slots[0]

    return retrieve


def load_all(*, config: bytes, num_shards: int, shard_id: int, **slots: Tensors) -> Done:
    parsed = parse_config(config)

    def action(emulator: Emulator, caller: Caller, *lists: Tensors) -> None:
        parsed.check_shard(num_shards, shard_id)
        emulator.engine(parsed).load_all(caller, shard_id, lists)

    lists = [_tensors(slots[name], tf.float32) for name in ALL_SLOTS]
    return on_engine("LoadAllTPUEmbeddingParameters", action, lists)


def retrieve_all(
    *, NumTables: int, config: bytes, num_shards: int, shard_id: int
) -> tuple[Tensors, ...]:
    parsed = parse_config(config)
    parsed.check_table_count(NumTables)

    def action(emulator: Emulator, _: Caller) -> Tensors:
        parsed.check_shard(num_shards, shard_id)
        return emulator.engine(parsed).retrieve_all(shard_id)

    dtypes = [tf.float32] * (len(ALL_SLOTS) * NumTables)
    flat = on_engine("RetrieveAllTPUEmbeddingParameters", action, (), dtypes)
    return tuple(
        _shaped(
            flat[slot * NumTables : (slot + 1) * NumTables],
            parsed.slot_shapes(slot, num_shards, shard_id),
        )
        for slot in range(len(ALL_SLOTS))
    )


class EnqueueInputs(NamedTuple):
    """The tensors of one Enqueue op, whatever that op calls them."""

    indices: Tensors
    ids: Tensors
    weights: Tensors
    mode_override: tf.Tensor | str
    device_ordinal: tf.Tensor | int

    def as_tensors(self) -> "EnqueueInputs":
        lists = [_tensors(values) for values in (self.indices, self.ids, self.weights)]
        return EnqueueInputs(*lists, *_tensors([self.mode_override, self.device_ordinal]))


Decode: TypeAlias = Callable[[Config, Sequence[batches.ListEntry]], Sequence[batches.Lookup]]


def _enqueue(op: str, decode: Decode, *per_core: EnqueueInputs) -> Done:
    """Queues a batch on each of one or more cores. If one batch is refused, none is queued."""
    for inputs in per_core:
        for other in (inputs.indices, inputs.weights):
            expected = len(inputs.ids)
            check_count(f"{op}: a list's length", len(other), expected, "that of the ids' list")

    def decoded(config: Config, caller: Caller, inputs: EnqueueInputs) -> CoreBatch:
        ordinal = np.asarray(inputs.device_ordinal)
        check_count("the size of device_ordinal", ordinal.size, 1, "a scalar")
        core = caller.core_at(config, ordinal.item())
        entries = [
            batches.ListEntry(np.array(indices), np.array(ids), np.array(weights))
            for indices, ids, weights in zip(
                inputs.indices, inputs.ids, inputs.weights, strict=True
            )
        ]
        mode_override = tf.convert_to_tensor(inputs.mode_override).numpy()
        return CoreBatch(core, mode_override, decode(config, entries))

    def action(emulator: Emulator, caller: Caller, *per_core: EnqueueInputs) -> None:
        engine = emulator.engine()
        engine.enqueue(caller, [decoded(engine.config, caller, inputs) for inputs in per_core])

    return on_engine(op, action, [inputs.as_tensors() for inputs in per_core])


def enqueue_on_cores(per_core: Sequence[EnqueueInputs], combiners: Sequence[str]) -> Done:
    """An EnqueueTPUEmbeddingArbitraryTensorBatch op for each core, all or nothing."""
    decode = functools.partial(batches.by_output, combiners=combiners, rank_1_is_splits=True)
    return _enqueue("EnqueueTPUEmbeddingArbitraryTensorBatch", decode, *per_core)


def enqueue_integer_batch(
    *, batch: Tensors, mode_override: tf.Tensor, device_ordinal: int = -1
) -> Done:
    nothing = [tf.constant(_NOTHING)] * len(batch)
    return _enqueue(
        "EnqueueTPUEmbeddingIntegerBatch",
        lambda config, entries: batches.by_output(config, entries, (), rank_1_is_splits=False),
        EnqueueInputs(nothing, batch, nothing, mode_override, device_ordinal),
    )


def by_output_kernel(op: str, indices: str, *, rank_1_is_splits: bool) -> Callable[..., Done]:
    """The kernel of an op whose lists have an entry for each output; `indices` names the first."""

    def enqueue(
        *,
        embedding_indices: Tensors,
        aggregation_weights: Tensors,
        mode_override: tf.Tensor,
        device_ordinal: int | tf.Tensor = -1,
        combiners: Sequence[str] = (),
        **first: Tensors,
    ) -> Done:
        decode = functools.partial(
            batches.by_output, combiners=combiners, rank_1_is_splits=rank_1_is_splits
        )
        inputs = EnqueueInputs(
            first[indices], embedding_indices, aggregation_weights, mode_override, device_ordinal
        )
        return _enqueue(op, decode, inputs)

    return enqueue


def by_feature_kernel(op: str, indices: str, *, ragged: bool) -> Callable[..., Done]:
    """The kernel of an op with `table_ids`; `indices` names its first list."""

    def enqueue(
        *,
        embedding_indices: Tensors,
        aggregation_weights: Tensors,
        mode_override: tf.Tensor,
        table_ids: Sequence[int],
        device_ordinal: int | tf.Tensor = -1,
        combiners: Sequence[str] = (),
        max_sequence_lengths: Sequence[int] = (),
        num_features: Sequence[int] = (),
        **first: Tensors,
    ) -> Done:
        decode = functools.partial(
            batches.by_feature,
            combiners=combiners,
            table_ids=table_ids,
            max_sequence_lengths=max_sequence_lengths,
            num_features=num_features,
            ragged=ragged,
        )
        inputs = EnqueueInputs(
            first[indices], embedding_indices, aggregation_weights, mode_override, device_ordinal
        )
        return _enqueue(op, decode, inputs)

    return enqueue


def receive(*, num_outputs: int, config: bytes) -> list[tf.Tensor]:
    parsed = parse_config(config)
    parsed.check_output_count("num_outputs", num_outputs)

    def action(emulator: Emulator, caller: Caller) -> Tensors:
        return emulator.engine(parsed).receive(caller)

    outputs = on_engine("RecvTPUEmbeddingActivations", action, (), [tf.float32] * num_outputs)
    return _shaped(outputs, parsed.activation_shapes())


def send(*, inputs: Tensors, learning_rates: Tensors, config: bytes) -> Done:
    parsed = parse_config(config)

    def action(emulator: Emulator, caller: Caller, gradients: Tensors, rates: Tensors) -> None:
        emulator.engine(parsed).send(caller, gradients, rates)

    lists = [_tensors(inputs, tf.float32), _tensors(learning_rates, tf.float32)]
    return on_engine("SendTPUEmbeddingGradients", action, lists)


def activations(
    *, embedding_variable: tf.Tensor, sliced_activations: tf.Tensor, table_id: int, lookup_id: int
) -> tf.Tensor:
    return tf.identity(sliced_activations)


def _enqueue_kernels() -> dict[str, Callable[..., Done]]:
    made = {"EnqueueTPUEmbeddingIntegerBatch": enqueue_integer_batch}
    op = "EnqueueTPUEmbeddingSparseBatch"
    made[op] = by_output_kernel(op, "sample_indices", rank_1_is_splits=False)
    op = "EnqueueTPUEmbeddingSparseTensorBatch"
    made[op] = by_feature_kernel(op, "sample_indices", ragged=False)
    for prefix in ("", "Dynamic"):
        op = f"{prefix}EnqueueTPUEmbeddingRaggedTensorBatch"
        made[op] = by_feature_kernel(op, "sample_splits", ragged=True)
        op = f"{prefix}EnqueueTPUEmbeddingArbitraryTensorBatch"
        made[op] = by_output_kernel(op, "sample_indices_or_row_splits", rank_1_is_splits=True)
    return made


_KERNELS: dict[str, Callable[..., Any]] = {
    "ConfigureTPUEmbedding": configure,
    "IsTPUEmbeddingInitialized": is_initialized,
    "LoadAllTPUEmbeddingParameters": load_all,
    "RetrieveAllTPUEmbeddingParameters": retrieve_all,
    "RecvTPUEmbeddingActivations": receive,
    "SendTPUEmbeddingGradients": send,
    "TPUEmbeddingActivations": activations,
    **_enqueue_kernels(),
    **{f"LoadTPUEmbedding{a.title}Parameters": load_kernel(a) for a in WITH_OWN_OPS.values()},
    **{
        f"RetrieveTPUEmbedding{a.title}Parameters": retrieve_kernel(a)
        for a in WITH_OWN_OPS.values()
    },
}
EMULATED = {op: tf.autograph.experimental.do_not_convert(fn) for op, fn in _KERNELS.items()}
"""Each op's kernel, by the op's name."""
