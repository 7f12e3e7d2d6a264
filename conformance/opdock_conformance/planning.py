"""Turns the options into the list of tasks."""

import collections
import contextlib
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from opdock import Backend, Check, ExpectedFailure, Kernel, Registry, UnknownOpError
from opdock_conformance import devices, environment
from opdock_conformance.assignment import Plan
from opdock_conformance.checks import checks_for
from opdock_conformance.errors import UsageError
from opdock_conformance.expectations import find_stale, pattern
from opdock_conformance.options import Options, selects_check
from opdock_conformance.results import FAMILIES, Result, Task
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.subject import has_generator
from opdock_conformance.subjects import Subjects
from opdock_conformance.variants import Variant

_NOT_IN_KERNEL_TABLE = "no kernel is registered for this dtype"


@dataclass(frozen=True)
class _Place:
    backend: Backend
    device: str | None
    """None if this machine has no device of the backend."""

    @property
    def device_type(self) -> str:
        return self.backend.device_types[0]


def plan(registry: Registry, options: Options, entries: Sequence[ExpectedFailure] = ()) -> Plan:
    """`entries` are the expected failures in the user's file."""
    asked = _Place(*devices.find(options.device, registry)) if options.device else None
    kernels = _selected_kernels(registry, options)
    problems = _problems(registry)
    if not problems and not any(_can_be_judged(registry, kernel) for kernel in kernels):
        raise UsageError(_no_reference(kernels[0].op_name) if kernels else "no kernel is selected")
    subjects = Subjects(registry, options)
    tasks = [task for kernel in kernels for task in _tasks(subjects, kernel, asked)]
    expected = _expected_of_plugins(registry)
    return Plan(
        tasks=_without_repeated_skips(_filtered(tasks, options)),
        expected=expected,
        attr_values={op: _attr_values(registry, op) for op in {k.op_name for k in kernels}},
        problems=problems,
        environment=environment.describe(),
        stale=_stale(registry, entries, [entry for _, entry in expected], tasks),
        notes=list(_notes(registry, options)),
    )


# Which kernels.


def _selected_kernels(registry: Registry, options: Options) -> list[Kernel]:
    for name in options.plugins:
        registry.plugin(name)
    if options.ops:
        kernels = [kernel for op in dict.fromkeys(options.ops) for kernel in registry.kernels(op)]
    else:
        kernels = registry.kernels()
        if options.plugins:
            kernels += _native_kernels_of_named_specs(registry, options.plugins)
    kernels = [kernel for kernel in kernels if _is_of_plugins(registry, kernel, options)]
    for name in options.kernels:
        if kernels and all(kernel.name != name for kernel in kernels):
            raise _unknown("kernel", name, [kernel.name for kernel in kernels])
    if options.kernels:
        kernels = [kernel for kernel in kernels if kernel.name in options.kernels]
    else:
        kernels = [
            kernel
            for kernel in kernels
            if not kernel.only_when_named or registry.owner(kernel).name in options.plugins
        ]
    return [kernel for kernel in kernels if _is_accepted(registry, kernel)]


def _is_accepted(registry: Registry, kernel: Kernel) -> bool:
    """The registry checks some kernels against their op only once that op is looked up."""
    try:
        return kernel in registry.kernels(kernel.op_name)
    except UnknownOpError:
        return False


def _native_kernels_of_named_specs(registry: Registry, plugins: Sequence[str]) -> list[Kernel]:
    kernels = []
    for op, (plugin, _) in registry.named_specs().items():
        if plugin.name in plugins:
            try:
                kernels += [k for k in registry.kernels(op) if _is_tensorflows(registry, k)]
            except UnknownOpError as error:
                plugin.report(f"an OpSpec names an unknown op: {error}")
    return kernels


def _is_of_plugins(registry: Registry, kernel: Kernel, options: Options) -> bool:
    if not options.plugins or registry.owner(kernel).name in options.plugins:
        return True
    op = kernel.op_name
    if kernel.only_when_named and kernel.name in options.kernels:  # A plugin's ops on a runtime.
        named = registry.named_specs().get(op)
        return (named[0] if named else registry.owner(op)).name in options.plugins
    if _plugin_of(registry, kernel) not in options.plugins:
        return False
    # A plugin that gives an op both a spec and a kernel asks for its own kernel to be judged.
    return bool(options.kernels) or all(
        registry.owner(other).name not in options.plugins for other in registry.kernels(op)
    )


def _is_tensorflows(registry: Registry, kernel: Kernel) -> bool:
    """Whether no plugin registered it: it is the native kernel of an op with no declaration."""
    return kernel.is_native and registry.owner(kernel) not in registry.plugins()


def _plugin_of(registry: Registry, kernel: Kernel) -> str:
    """The plugin that registered the kernel, or that gave TensorFlow's own kernel its spec."""
    named = registry.named_specs().get(kernel.op_name)
    if named and _is_tensorflows(registry, kernel):
        return named[0].name
    return registry.owner(kernel).name


def _can_be_judged(registry: Registry, kernel: Kernel) -> bool:
    spec = registry.spec(kernel.op_name)
    return bool(spec.reference or spec.scenarios)


# Which tasks.


def _tasks(subjects: Subjects, kernel: Kernel, asked: _Place | None) -> Iterator[Task]:
    for place in [asked] if asked else _places(subjects.registry, kernel):
        for variant in subjects.variants(kernel, place.device_type):
            yield from _tasks_of_variant(subjects, kernel, place, variant, is_asked=bool(asked))
        if asked and _is_tensorflows(subjects.registry, kernel):
            yield from _lacking(subjects, kernel, place)


def _places(registry: Registry, kernel: Kernel) -> list[_Place]:
    served = [backend for backend in registry.backends() if backend.name in kernel.backends]
    places = [_Place(backend, next(iter(devices.of_backend(backend)), None)) for backend in served]
    if _is_tensorflows(registry, kernel):  # Nobody claimed that it runs on an absent device.
        return [place for place in places if place.device]
    return places


def _tasks_of_variant(
    subjects: Subjects, kernel: Kernel, place: _Place, variant: Variant, is_asked: bool
) -> Iterator[Task]:
    registry = subjects.registry
    if not _can_be_judged(registry, kernel):
        task = _task(registry, kernel, place, variant, "values")
        yield Result.of(task, "skipped", _no_reference(kernel.op_name))
        return
    lacks = _why_not_served(registry, kernel, place, variant.dtype)
    is_unavailable = bool(kernel.unavailable and kernel.unavailable())
    if lacks and not is_asked and not is_unavailable:
        return
    subject = subjects.subject(kernel, variant, place.device or "", place.device_type)
    for check in checks_for(subject).values():
        task = _task(registry, kernel, place, variant, check.id, check.version)
        if place.device is None:
            yield Result.of(task, "skipped", f"there is no {place.device_type} device here")
        elif lacks:
            yield Result.of(task, "skipped", lacks, unsupported=not is_unavailable)
        else:
            yield task


def _lacking(subjects: Subjects, kernel: Kernel, place: _Place) -> Iterator[Result]:
    """A skipped result for each dtype that TensorFlow's CPU kernel has and this device lacks."""
    present = {variant.dtype for variant in subjects.variants(kernel, place.device_type)}
    for variant in subjects.variants(kernel, "CPU"):
        if variant.has_first_types and variant.dtype not in present:
            task = _task(subjects.registry, kernel, place, variant, "values")
            reason = f"{_NOT_IN_KERNEL_TABLE} on {place.device_type}"
            yield Result.of(task, "skipped", reason, unsupported=True)


def _task(
    registry: Registry,
    kernel: Kernel,
    place: _Place,
    variant: Variant,
    check: str,
    checks_version: int = 1,
) -> Task:
    op = kernel.op_name
    return Task(
        id="/".join([op, kernel.name, place.backend.name, variant.name, check]),
        plugin=_plugin_of(registry, kernel),
        op=op,
        op_family=registry.spec(op).family,
        kernel=kernel.name,
        backend=place.backend.name,
        dtype=variant.dtype,
        types=dict(variant.types),
        check=check,
        checks_version=checks_version,
        device=place.device,
    )


def _why_not_served(registry: Registry, kernel: Kernel, place: _Place, dtype: str) -> str | None:
    if kernel.unavailable and (reason := kernel.unavailable()):
        return reason
    if _is_tensorflows(registry, kernel):  # Its variants come from the device's kernel table.
        return None
    op = kernel.op_name
    value_of_t = dtype if "T" in registry.op(op).schema.attributes else None
    explanation = registry.explain(op, place.backend.name, value_of_t, name=kernel.name, eager=True)
    if explanation.winner is kernel:
        return None
    return f"the kernel does not run on {place.device_type} with this dtype"


def _filtered(tasks: list[Task], options: Options) -> list[Task]:
    """The tasks of the selected checks and dtypes. What a device lacks stays, for any check."""
    checks = [task.check for task in tasks if not _stands_for_every_check(task)]
    for wanted in options.checks:
        if checks and not any(selects_check(wanted, check) for check in checks):
            raise _unknown("check", wanted, [*FAMILIES, *checks])
    for dtype in options.dtypes:
        if tasks and all(task.dtype != dtype for task in tasks):
            raise _unknown("dtype", dtype, [task.dtype for task in tasks])
    return [
        task
        for task in tasks
        if not options.checks
        or _stands_for_every_check(task)
        or any(selects_check(wanted, task.check) for wanted in options.checks)
        if not options.dtypes or task.dtype in options.dtypes
    ]


def _stands_for_every_check(task: Task) -> bool:
    """Whether it is the one result that `_lacking` gives for a dtype."""
    return isinstance(task, Result) and task.message.startswith(_NOT_IN_KERNEL_TABLE)


def _without_repeated_skips(tasks: list[Task]) -> list[Task]:
    """An absent backend is reported once for each check, and not for each dtype too."""
    kept: dict[object, Task] = {}
    for task in tasks:
        is_absent = task.device is None
        key = (task.op, task.kernel, task.backend, task.check) if is_absent else task.id
        kept.setdefault(key, task)
    return list(kept.values())


# What else the plan says.


def _expected_of_plugins(registry: Registry) -> list[tuple[str, ExpectedFailure]]:
    return [(plugin.name, entry) for plugin, entry in registry.expected_failures()]


def _stale(
    registry: Registry,
    file_entries: Sequence[ExpectedFailure],
    plugin_entries: Sequence[ExpectedFailure],
    tasks: list[Task],
) -> list[str]:
    """A plugin's entries are looked at only for the ops of this run, which keeps planning quick."""
    planned = collections.defaultdict(list)
    for task in tasks:
        planned[task.op].append(task)
    every_check = Subjects(registry, replace(Options(), profile="full"))

    def possible_tasks(op: str) -> list[Task]:
        with contextlib.suppress(UnknownOpError):
            kernels = registry.kernels(op)
            return [task for k in kernels for task in _tasks(every_check, k, None)] + planned[op]
        return []

    ops = {*(k.op_name for k in registry.kernels()), *registry.named_specs(), *planned}
    # An entry that need not fail may well name a dtype that only other devices have.
    of_this_run = [e for e in plugin_entries if e.strict and (e.op in planned or e.op not in ops)]
    unplanned = set(find_stale([*file_entries, *of_this_run], list(planned), planned.__getitem__))
    doubtful = [entry for entry in (*file_entries, *of_this_run) if pattern(entry) in unplanned]
    return find_stale(doubtful, ops, possible_tasks)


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


def _no_reference(op: str) -> str:
    return f"{op} has no reference, so it cannot be judged; a plugin's OpSpec gives an op one"


def _unknown(kind: str, name: str, known: list[str]) -> UsageError:
    names = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(name, names) or [n for n in names if "." not in n]
    return UsageError(
        f"no {kind} {name!r} is among those selected; did you mean {', '.join(nearest)}?"
    )
