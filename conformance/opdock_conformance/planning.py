"""Turns the options into the list of tasks."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from opdock import Backend, Check, ExpectedFailure, Kernel, Registry
from opdock_conformance import devices, environment
from opdock_conformance.assignment import Plan
from opdock_conformance.checks import probes_for
from opdock_conformance.errors import UsageError
from opdock_conformance.expectations import find_stale
from opdock_conformance.options import Options, selects_check
from opdock_conformance.results import FAMILIES, Result, Task
from opdock_conformance.sampling.recipes import varied_attrs
from opdock_conformance.subject import Subject, dtypes_of


@dataclass(frozen=True)
class _Place:
    backend: Backend
    device: str | None


def plan(registry: Registry, options: Options, entries: Sequence[ExpectedFailure] = ()) -> Plan:
    asked = _Place(*devices.find(options.device, registry)) if options.device else None
    kernels = _selected_kernels(registry, options)
    tasks = [task for kernel in kernels for task in _tasks(registry, kernel, options, asked)]
    for pattern in options.checks:
        if tasks and not any(selects_check(pattern, task.check) for task in tasks):
            raise _unknown("check", pattern, [*FAMILIES, *(task.check for task in tasks)])
    tasks = [t for t in tasks if any(selects_check(p, t.check) for p in options.checks or ["*"])]

    declared = registry.expected_failures()
    problems = _problems(registry)
    if not problems and not any(_can_be_judged(registry, kernel) for kernel in kernels):
        raise UsageError(_no_reference(kernels[0].op_name) if kernels else "no kernel is selected")

    def possible_tasks(op: str) -> list[Task]:
        everything = Options(profile="full")
        found = [t for k in registry.kernels(op) for t in _tasks(registry, k, everything, None)]
        return found + [task for task in tasks if task.op == op]

    return Plan(
        # A backend that is absent is reported once for each check, not for each dtype too.
        tasks=list({_skip_key(task): task for task in reversed(tasks)}.values())[::-1],
        expected=[(plugin.name, entry) for plugin, entry in declared],
        attr_values={
            kernel.op_name: {
                name: [repr(value) for value in values]
                for name, values in varied_attrs(registry.op(kernel.op_name).schema).items()
            }
            for kernel in kernels
        },
        problems=problems,
        environment=environment.describe(),
        stale=find_stale(
            [*entries, *(entry for _, entry in declared)],
            {kernel.op_name for kernel in registry.kernels()} | {task.op for task in tasks},
            possible_tasks,
        ),
    )


def _selected_kernels(registry: Registry, options: Options) -> list[Kernel]:
    for name in options.plugins:
        registry.plugin(name)
    kernels = [k for op in dict.fromkeys(options.ops) for k in registry.kernels(op)]
    kernels = [
        kernel
        for kernel in (kernels if options.ops else registry.kernels())
        if not options.plugins or registry.owner(kernel).name in options.plugins
    ]
    for name in options.kernels:
        if kernels and all(kernel.name != name for kernel in kernels):
            raise _unknown("kernel", name, [kernel.name for kernel in kernels])
    return [kernel for kernel in kernels if not options.kernels or kernel.name in options.kernels]


def _tasks(
    registry: Registry, kernel: Kernel, options: Options, asked: _Place | None
) -> Iterator[Task]:
    op = kernel.op_name
    dtypes = dtypes_of(kernel, registry.op(op).schema)
    served = [backend for backend in registry.backends() if backend.name in kernel.backends]
    places = [_Place(backend, next(iter(devices.of_backend(backend)), None)) for backend in served]
    for place in [asked] if asked else places:
        for dtype in dtypes:
            reason = _obstacle(registry, kernel, place, dtype)
            subject = Subject(registry, kernel, dtype, place.device or "", options)
            checks = list(probes_for(subject)) if _can_be_judged(registry, kernel) else ["values"]
            for check in checks:
                task = Task(
                    id="/".join([op, kernel.name, place.backend.name, dtype, check]),
                    plugin=registry.owner(kernel).name,
                    op=op,
                    kernel=kernel.name,
                    backend=place.backend.name,
                    dtype=dtype,
                    check=check,
                    device=place.device,
                )
                yield Result.of(task, "skipped", reason) if reason else task


def _obstacle(registry: Registry, kernel: Kernel, place: _Place, dtype: str) -> str | None:
    op, backend = kernel.op_name, place.backend
    if not _can_be_judged(registry, kernel):
        return _no_reference(op)
    if place.device is None:
        return f"there is no {backend.device_types[0]} device here"
    # A native kernel's dtypes differ between devices.
    if backend.name in kernel.backends and not kernel.is_native:
        return None
    if registry.explain(op, backend.name, dtype, name=kernel.name).winner is kernel:
        return None
    return f"the kernel does not run on {backend.device_types[0]} with this dtype"


def _can_be_judged(registry: Registry, kernel: Kernel) -> bool:
    spec = registry.spec(kernel.op_name)
    return bool(spec.reference or spec.scenarios)


def _no_reference(op: str) -> str:
    return f"{op} has no reference, so it cannot be judged; a plugin's OpSpec gives an op one"


def _skip_key(task: Task) -> object:
    if isinstance(task, Result):
        return task.op, task.kernel, task.backend, task.check
    return task.id


def _problems(registry: Registry) -> list[str]:
    problems = [
        f"plugin {plugin.name} is broken: the id {check.id!r} of its check "
        f"must start with one of {', '.join(FAMILIES)} and a dot"
        for plugin, check in registry.collect("opdock_checks", Check)
        if not check.id.startswith(tuple(f"{family}." for family in FAMILIES))
    ]
    return problems + [
        f"plugin {plugin.name} is broken: {error}"
        for plugin in registry.plugins()
        for error in plugin.errors
    ]


def _unknown(kind: str, name: str, known: list[str]) -> UsageError:
    names = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(name, names) or [n for n in names if "." not in n]
    return UsageError(
        f"no {kind} {name!r} is among those selected; did you mean {', '.join(nearest)}?"
    )
