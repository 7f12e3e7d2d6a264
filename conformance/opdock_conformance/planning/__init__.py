"""Turns the options into the plan of a run."""

import collections
from collections.abc import Iterator, Sequence

from opdock import Check, ExpectedFailure, Registry
from opdock_conformance import devices, environment
from opdock_conformance.assignment import Plan
from opdock_conformance.errors import UsageError
from opdock_conformance.options import Options
from opdock_conformance.planning.kernels import (
    can_be_judged,
    no_reference,
    selected_kernels,
)
from opdock_conformance.planning.staleness import stale_entries
from opdock_conformance.planning.tasks import Place, filtered, tasks_of, without_repeated_skips
from opdock_conformance.results import FAMILIES
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.subject import has_generator
from opdock_conformance.subjects import Subjects


def plan(registry: Registry, options: Options, entries: Sequence[ExpectedFailure] = ()) -> Plan:
    """`entries` are the expected failures in the user's file."""
    asked = Place(*devices.find(options.device, registry)) if options.device else None
    kernels = selected_kernels(registry, options)
    problems = _problems(registry)
    if not problems and not any(can_be_judged(registry, kernel) for kernel in kernels):
        raise UsageError(no_reference(kernels[0].op_name) if kernels else "no kernel is selected")
    subjects = Subjects(registry, options)
    tasks = [task for kernel in kernels for task in tasks_of(subjects, kernel, asked)]
    expected = _expected_of_plugins(registry)
    return Plan(
        tasks=without_repeated_skips(filtered(tasks, options)),
        expected=expected,
        attr_values={op: _attr_values(registry, op) for op in {k.op_name for k in kernels}},
        problems=problems,
        environment=environment.describe(),
        stale=stale_entries(registry, entries, [entry for _, entry in expected], tasks),
        notes=list(_notes(registry, options)),
    )


def _expected_of_plugins(registry: Registry) -> list[tuple[str, ExpectedFailure]]:
    return [(plugin.name, entry) for plugin, entry in registry.expected_failures()]


def _attr_values(registry: Registry, op: str) -> dict[str, list[str]]:
    varied = varied_attrs(registry.op(op).schema, with_types=not has_generator(registry, op))
    return {name: [repr(value) for value in values] for name, values in varied.items()}


def _notes(registry: Registry, options: Options) -> Iterator[str]:
    if options.plugins or options.ops or options.kernels:
        return
    counts = collections.Counter(plugin.name for plugin, _ in registry.named_specs().values())
    for plugin, count in counts.items():
        yield (
            f"TensorFlow's own kernels of {count} ops were left out. "
            f"To judge them: opdock conform --plugin {plugin}"
        )


def _problems(registry: Registry) -> list[str]:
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
