"""A configured engine: what each op does once its inputs have values.

Every method checks all that it can refuse before it changes anything.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from opdock import SchemaError
from opdock_tpu_embedding.algorithms import ALL_SLOTS
from opdock_tpu_embedding.config import Config, Table
from opdock_tpu_embedding.cores import Caller
from opdock_tpu_embedding.engine import rules, workers
from opdock_tpu_embedding.engine.batches import Lookup, check_mode_override
from opdock_tpu_embedding.engine.shards import Shard
from opdock_tpu_embedding.engine.steps import Batch, Sent, Steps
from opdock_tpu_embedding.engine.tables import ShardedTable

T = TypeVar("T")


class Machine:
    def __init__(self, config: Config, host: str, placed: Callable[[str, int], str | None]) -> None:
        """`placed` gives the device that the user chose for a table's shard, if any."""
        self.config = config
        self.tables = [ShardedTable(config, table, host) for table in config.tables]
        self._host = host
        self._placed = placed
        self._steps = Steps(config)
        self._step_elements = sum(map(math.prod, config.activation_shapes()))

    def load(
        self, caller: Caller, position: int, shard_id: int, slots: Sequence[tf.Tensor]
    ) -> None:
        table = self.config.tables[position]
        for name, value in zip(table.algorithm.slots, slots, strict=True):
            self._check_slot(name, value, position, shard_id)
        self._store(caller, shard_id, {position: slots})

    def load_all(self, caller: Caller, shard_id: int, lists: Sequence[Sequence[tf.Tensor]]) -> None:
        for slot, (name, values) in enumerate(zip(ALL_SLOTS, lists, strict=True)):
            self.config.check_table_count(len(values))
            for position, (table, value) in enumerate(zip(self.config.tables, values, strict=True)):
                if slot < table.slot_count:
                    self._check_slot(f"{name}[{position}]", value, position, shard_id)
                elif value.shape.num_elements():
                    raise SchemaError(
                        f"{name}[{position}] has shape {value.shape}, expected no elements: "
                        f"{table.describe_slots()}"
                    )
        self._store(
            caller,
            shard_id,
            {
                position: [values[position] for values in lists[: table.slot_count]]
                for position, table in enumerate(self.config.tables)
            },
        )

    def retrieve(self, position: int, shard_id: int) -> list[tf.Tensor]:
        self.catch_up()
        held = self.tables[position]
        return held.read(shard_id, len(held.table.algorithm.slots))

    def retrieve_all(self, shard_id: int) -> list[tf.Tensor]:
        """Every list's tensors, one list after another."""
        self.catch_up()
        held = [table.read(shard_id, table.table.slot_count) for table in self.tables]
        unused = tf.zeros((0, 0))
        return [
            values[slot] if slot < len(values) else unused
            for slot in range(len(ALL_SLOTS))
            for values in held
        ]

    def enqueue(self, core: int, mode_override: object, lookups: Sequence[Lookup]) -> None:
        mode = check_mode_override(mode_override)
        self._steps.enqueue(
            core, Batch(self.config.mode if mode == "unspecified" else mode, lookups)
        )

    def receive(self, replica: int) -> list[tf.Tensor]:
        batches, visible = self._steps.check_receive(replica)
        self.catch_up(visible)
        by_core = [self._activations(batch) for batch in batches]
        self._steps.receive(replica)
        joined = [p[0] if len(p) == 1 else tf.concat(p, 0) for p in zip(*by_core, strict=True)]
        return [
            rows if len(shape) == 2 else tf.reshape(rows, shape)
            for rows, shape in zip(joined, self.config.activation_shapes(), strict=True)
        ]

    def send(
        self, replica: int, gradients: Sequence[tf.Tensor], rates: Sequence[tf.Tensor]
    ) -> None:
        self._check_gradients(gradients, rates)
        for table in self.config.tables:
            rules.check_trainable(table)
        self._steps.check_send(replica)
        self._steps.send(replica, gradients, [float(rate) for rate in rates])
        if not self.config.pipelined:
            self.catch_up()

    def catch_up(self, limit: float = float("inf")) -> None:
        """Applies the steps below `limit` for which every core has sent its gradients."""
        for step in self._steps.take_complete(limit):
            self._train(step)

    def _activations(self, batch: Batch) -> list[tf.Tensor]:
        members = defaultdict(list)
        for index, output in enumerate(self.config.outputs):
            members[output.table_id].append(index)
        results: dict[int, tf.Tensor] = {}
        for position, indices in members.items():
            lookups = [(batch.lookups[i], self.config.outputs[i].cells) for i in indices]
            rows = self.tables[position].activations(lookups)
            results.update(zip(indices, rows, strict=True))
        return [results[index] for index in sorted(results)]

    def _train(self, step: Sequence[Sent]) -> None:
        gradients = defaultdict(list)
        for sent in step:
            width = len(sent.batches)
            parts = [[g] if width == 1 else tf.split(g, width) for g in sent.gradients]
            for core, batch in enumerate(sent.batches):
                for output, lookup, part in zip(
                    self.config.outputs, batch.lookups, parts, strict=True
                ):
                    gradients[output.table_id].append((lookup, part[core]))
        plans = [
            functools.partial(held.updates, gradients[position], _rate(held.table, step[0].rates))
            for position, held in enumerate(self.tables)
        ]
        self._run_all([job for jobs in self._run_all(plans) for job in jobs])

    def _run_all(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        return workers.run_all(jobs, self._host, self._step_elements)

    def _store(self, caller: Caller, shard_id: int, slots: dict[int, Sequence[tf.Tensor]]) -> None:
        shards = {}
        for position, values in slots.items():
            table = self.config.tables[position]
            device = self._placed(table.name, shard_id) or caller.device or self._host
            shards[position] = Shard(table, device, values)
        self.catch_up()
        for position, shard in shards.items():
            self.tables[position].shards[shard_id] = shard

    def _check_slot(self, name: str, value: tf.Tensor, position: int, shard_id: int) -> None:
        table = self.config.tables[position]
        if value.shape != (expected := table.shard_shape(self.config.hosts, shard_id)):
            raise SchemaError(
                f"{name} has shape {value.shape}, expected {expected}: "
                f"{table.describe(self.config.hosts, shard_id)}"
            )

    def _check_gradients(self, gradients: Sequence[tf.Tensor], rates: Sequence[tf.Tensor]) -> None:
        config = self.config
        config.check_send_counts(len(gradients), len(rates))
        for index, (gradient, shape) in enumerate(
            zip(gradients, config.activation_shapes(), strict=True)
        ):
            if gradient.shape != shape:
                raise SchemaError(
                    f"inputs[{index}] has shape {gradient.shape}, expected {shape}, "
                    f"that of the activations of {config.outputs[index].label}"
                )
        for index, rate in enumerate(rates):
            if rate.shape.rank:
                raise SchemaError(f"learning_rates[{index}] has shape {rate.shape}, expected ()")


def _rate(table: Table, dynamic_rates: Sequence[float]) -> float:
    rate = table.optimization.learning_rate
    return float(dynamic_rates[rate.dynamic.tag] if rate.HasField("dynamic") else rate.constant)
