"""Turns `--chains N` into tasks, one for each chain and runtime, and each task into its exam."""

import collections
import functools
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from opdock import ChainStep
from opdock_conformance import progress
from opdock_conformance.chains.drawing import draw_chain
from opdock_conformance.chains.exam import ChainExam
from opdock_conformance.chains.sketch import takes
from opdock_conformance.checks.exam import Skip
from opdock_conformance.errors import UsageError
from opdock_conformance.expected.known import Known
from opdock_conformance.messages import Plan
from opdock_conformance.model.converters import converter_of, kernel_named, kernel_obstacle
from opdock_conformance.model.nodes import ops_of
from opdock_conformance.model.planning import lacking_nodes, obstacle
from opdock_conformance.model.sources import Source
from opdock_conformance.model.trial import Model, Target
from opdock_conformance.planning import broken_plugins
from opdock_conformance.planning.kernels import nothing_selected
from opdock_conformance.results import CHAIN_CHECK, WHOLE_CHAIN, Task
from opdock_conformance.subject import devices
from opdock_conformance.subject.subjects import Subjects

DTYPES = ("float32", "int32", "float16", "bfloat16", "float64", "int64")
_DEFAULT_TURNS = (*["float32"] * 5, "int32")


class ChainPlanner:
    def __init__(self, subjects: Subjects) -> None:
        self._registry, self._setup = subjects.registry, subjects.setup
        self._options = subjects.setup.options

    @functools.cached_property
    def _steps(self) -> list[ChainStep]:
        return [step for _, step in self._registry.collect("opdock_chain_steps", ChainStep)]

    def plan(self, known: Known) -> Plan:
        backend, device = devices.find(self._options.device or "/CPU:0", self._registry)
        kernels = list(dict.fromkeys(self._options.kernel)) or ["native"]
        obstacles = {name: self._obstacle(name, device) for name in kernels}
        tasks = [
            Task(
                id="/".join([WHOLE_CHAIN, name, backend.name, dtype, CHAIN_CHECK, str(number)]),
                plugin="chains",
                op=WHOLE_CHAIN,
                kernel=name,
                backend=backend.name,
                dtype=dtype,
                check=CHAIN_CHECK,
                device=device,
                skipped_because=obstacles[name],
            )
            for name in kernels
            for dtype, number in self._chains()
        ]
        problems = broken_plugins(self._registry)
        return Plan(tasks, dict(known.environment), problems=problems, runtimes=set(kernels))

    def exam_of(self, task: Task) -> ChainExam:
        number, device = int(task.id.rpartition("/")[2]), task.device or ""
        with progress.of_the_reference():
            drawn = draw_chain(self._steps, self._options.seed, number, task.dtype)
        graph, lacking = drawn.graph, ""
        if task.kernel == "native":
            if ops := ops_of(graph, lacking_nodes(graph, device)):
                lacking = f"{device} has no kernel for {', '.join(ops)}"
        elif reason := obstacle(self._registry, graph, task.kernel, device, []):
            raise Skip(reason)
        tolerance = Source(self._registry, self._setup).tolerance(graph)
        converter = converter_of(self._registry, task.kernel)
        target = Target(self._registry, task.kernel, converter, device, tolerance)
        return ChainExam(
            Model(drawn.truth(tolerance)), target, self._scratch(task), drawn.steps, lacking
        )

    def _chains(self) -> Iterator[tuple[str, int]]:
        """Yield each chain's dtype, and its number among those of that dtype."""
        for dtype in self._options.dtype:
            if dtype not in DTYPES:
                raise nothing_selected("--dtype", dtype, DTYPES)
        wanted = list(dict.fromkeys(self._options.dtype)) or _DEFAULT_TURNS
        turns = [t for t in wanted if any(takes(step, tf.as_dtype(t)) for step in self._steps)]
        if not turns:
            causes = broken_plugins(self._registry) or ["The plugin `standard` has them."]
            raise UsageError("\n".join(["no plugin has steps for such chains.", *causes]))
        counts: collections.Counter[str] = collections.Counter()
        for index in range(self._options.chains or 0):
            dtype = turns[index % len(turns)]
            yield dtype, counts[dtype]
            counts[dtype] += 1

    def _obstacle(self, name: str, device: str) -> str:
        """Say why this kernel can run no chain."""
        kernel = kernel_named(self._registry, name)
        return kernel_obstacle(kernel, device) if kernel else ""

    def _scratch(self, task: Task) -> str:
        """A crash's journal knows nodes by their names, which all chains share."""
        return self._setup.scratch and str(Path(self._setup.scratch, task.id.replace("/", "_")))
