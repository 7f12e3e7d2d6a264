"""Turns the options into the plan of a run."""

import collections
from collections.abc import Collection, Iterator, Mapping

from opdock import Check, Registry
from opdock_conformance.checks.table import CHECKS_OF_GIVEN_SIZES
from opdock_conformance.errors import UsageError
from opdock_conformance.expected.known import Known
from opdock_conformance.expected.matching import holds_in, matches, pattern
from opdock_conformance.messages import Plan, Setup
from opdock_conformance.options import Options
from opdock_conformance.planning.filters import filtered, without_repeated_skips
from opdock_conformance.planning.given_sizes import require_given_sizes
from opdock_conformance.planning.kernels import (
    can_be_judged,
    no_reference,
    nothing_selected,
    plugin_of_op,
    selected_kernels,
)
from opdock_conformance.planning.staleness import PossibleTasks
from opdock_conformance.planning.tasks import Site, TaskLister
from opdock_conformance.results import FAMILIES, Task
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.sampling.from_declaration import has_size
from opdock_conformance.subject import devices
from opdock_conformance.subject.dtypes import has_generator
from opdock_conformance.subject.subjects import Subjects


def plan(subjects: Subjects, known: Known) -> Plan:
    registry, setup, options = subjects.registry, subjects.setup, subjects.setup.options
    asked = Site(*devices.find(options.device, registry)) if options.device else None
    kernels = selected_kernels(registry, options)
    problems = broken_plugins(registry)
    if not problems and not any(can_be_judged(registry, kernel) for kernel in kernels):
        raise UsageError(no_reference(kernels[0].op_name) if kernels else "no kernel is selected")
    lister = TaskLister(subjects, known)
    tasks = [task for kernel in kernels for task in lister.tasks_of(kernel, asked)]
    try:
        tasks = without_repeated_skips(filtered(tasks, options))
        _require_each_plugin(registry, options, tasks)
        _require_each_size(subjects, tasks)
    except UsageError as error:  # A broken plugin is the likelier cause.
        raise UsageError("\n".join([str(error), *problems])) from None

    ops = dict.fromkeys(task.op for task in tasks)
    possible, ids = PossibleTasks(registry, known, asked, ops), {task.id for task in tasks}
    to_update = setup.entries if options.update_expected else ()
    return Plan(
        tasks=tasks,
        environment=dict(known.environment),
        attr_values={op: _attr_values(registry, op) for op in ops},
        problems=problems,
        stale=list(_stale(registry, setup, known.environment, possible, ops)),
        wholly_planned=[entry for entry in to_update if possible.names_only(entry, ids)],
        ops_of_plugins={op for op in possible.ops if _is_of(registry, op, options)},
        runtimes={kernel.name for kernel in kernels if kernel.is_runtime},
        notes=list(_notes(registry, options)),
    )


def _require_each_plugin(registry: Registry, options: Options, tasks: list[Task]) -> None:
    present = {task.plugin for task in tasks}
    present |= {plugin_of_op(registry, op) for op in {task.op for task in tasks}}
    for name in options.plugin:
        if name not in present:
            raise nothing_selected("--plugin", name, sorted(present))


def _require_each_size(subjects: Subjects, tasks: list[Task]) -> None:
    """Each `--size` must be tested, so it needs an op that has it, and a check that runs it."""
    sizes = subjects.setup.options.sizes
    if not sizes:
        return
    selected = [task for task in tasks if task.check in CHECKS_OF_GIVEN_SIZES]
    if not selected:
        checks = " and ".join(CHECKS_OF_GIVEN_SIZES)
        raise UsageError(f"--size is tested by {checks}, which the run does not select")
    for name in sizes:
        own = [task for task in selected if has_size(subjects.registry.op(task.op).schema, name)]
        if own and all(task.skipped_because for task in own):
            raise UsageError(f"nothing was tested at --size {name}: {own[0].skipped_because}")
    of_op = {task.op: task for task in selected if not task.skipped_because}
    if not of_op:
        raise UsageError(f"nothing was tested at any --size: {selected[0].skipped_because}")
    require_given_sizes([subjects.of_task(task) for task in of_op.values()])


def _is_of(registry: Registry, op: str, options: Options) -> bool:
    return bool(options.plugin and options.kernel) and plugin_of_op(registry, op) in options.plugin


def _stale(
    registry: Registry,
    setup: Setup,
    environment: Mapping[str, str],
    possible: PossibleTasks,
    ops_of_run: Collection[str],
) -> Iterator[str]:
    """A plugin's entries are looked at only for the ops of this run, which keeps planning quick."""
    entries = [(str(setup.options.expected_failures), entry) for entry in setup.entries]
    for plugin, entry in registry.expected_failures():
        ops = [op for op in possible.ops if matches(op, entry.op)]
        # An entry that need not fail may well name a dtype that only other devices have.
        if entry.strict and (not ops or all(op in ops_of_run for op in ops)):
            entries.append((f"plugin {plugin.name}", entry))
    for source, entry in entries:
        if holds_in(entry, environment) and possible.is_stale(entry):
            yield f"{source}: the expected failure {pattern(entry)} is stale: it matches no check"


def _attr_values(registry: Registry, op: str) -> dict[str, list[str]]:
    varied = varied_attrs(registry.op(op).schema, with_types=not has_generator(registry, op))
    return {name: [repr(value) for value in values] for name, values in varied.items()}


def _notes(registry: Registry, options: Options) -> Iterator[str]:
    if options.plugin or options.op or options.kernel:
        return
    counts = collections.Counter(plugin.name for plugin, _ in registry.named_specs().values())
    for plugin, count in counts.items():
        yield (
            f"TensorFlow's own kernels of {count} ops were left out. "
            f"To judge them: opdock conform --plugin {plugin}"
        )


def broken_plugins(registry: Registry) -> list[str]:
    problems = [
        f"plugin {plugin.name} is broken: the id {check.id!r} of its check "
        f"must start with one of {', '.join(FAMILIES)} and a dot"
        for plugin, check in registry.collect("opdock_checks", Check)
        if not check.id.startswith(tuple(f"{family}." for family in FAMILIES))
    ]
    registry.expected_failures()  # A hook's errors appear once it has been called.
    return problems + [
        f"plugin {plugin.name} is broken: {error}"
        for plugin in registry.plugins()
        for error in plugin.errors
    ]
