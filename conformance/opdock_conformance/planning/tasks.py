"""Lists the tasks of a kernel: one for each check, device and choice of dtypes."""

from collections.abc import Iterator
from dataclasses import dataclass

from opdock import Backend, Kernel, Registry
from opdock_conformance import devices
from opdock_conformance.checks import checks_for
from opdock_conformance.options import Options, selects_check
from opdock_conformance.planning.kernels import (
    can_be_judged,
    is_tensorflows,
    no_reference,
    plugin_of,
    unknown_name,
)
from opdock_conformance.results import FAMILIES, Result, Task
from opdock_conformance.subjects import Subjects
from opdock_conformance.variants import Variant

_NOT_IN_KERNEL_TABLE = "no kernel is registered for this dtype"


@dataclass(frozen=True)
class Place:
    backend: Backend
    device: str | None
    """None if this machine has no device of the backend."""

    @property
    def device_type(self) -> str:
        return self.backend.device_types[0]


def tasks_of(subjects: Subjects, kernel: Kernel, asked: Place | None) -> Iterator[Task]:
    for place in [asked] if asked else _places(subjects.registry, kernel):
        for variant in subjects.variants(kernel, place.device_type):
            yield from _tasks_of_variant(subjects, kernel, place, variant, is_asked=bool(asked))
        if asked and is_tensorflows(subjects.registry, kernel):
            yield from _lacking(subjects, kernel, place)


def _places(registry: Registry, kernel: Kernel) -> list[Place]:
    served = [backend for backend in registry.backends() if backend.name in kernel.backends]
    places = [Place(backend, next(iter(devices.of_backend(backend)), None)) for backend in served]
    if is_tensorflows(registry, kernel):  # Nobody claimed that it runs on an absent device.
        return [place for place in places if place.device]
    return places


def _tasks_of_variant(
    subjects: Subjects, kernel: Kernel, place: Place, variant: Variant, is_asked: bool
) -> Iterator[Task]:
    registry = subjects.registry
    if not can_be_judged(registry, kernel):
        task = _task(registry, kernel, place, variant, "values")
        yield Result.of(task, "skipped", no_reference(kernel.op_name))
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


def _lacking(subjects: Subjects, kernel: Kernel, place: Place) -> Iterator[Result]:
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
    place: Place,
    variant: Variant,
    check: str,
    checks_version: int = 1,
) -> Task:
    op = kernel.op_name
    return Task(
        id="/".join([op, kernel.name, place.backend.name, variant.name, check]),
        plugin=plugin_of(registry, kernel),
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


def _why_not_served(registry: Registry, kernel: Kernel, place: Place, dtype: str) -> str | None:
    if kernel.unavailable and (reason := kernel.unavailable()):
        return reason
    if is_tensorflows(registry, kernel):  # Its variants come from the device's kernel table.
        return None
    op = kernel.op_name
    value_of_t = dtype if "T" in registry.op(op).schema.attributes else None
    explanation = registry.explain(op, place.backend.name, value_of_t, name=kernel.name, eager=True)
    if explanation.winner is kernel:
        return None
    return f"the kernel does not run on {place.device_type} with this dtype"


def filtered(tasks: list[Task], options: Options) -> list[Task]:
    """The tasks of the selected checks and dtypes. What a device lacks stays, for any check."""
    checks = [task.check for task in tasks if not _stands_for_every_check(task)]
    for wanted in options.checks:
        if checks and not any(selects_check(wanted, check) for check in checks):
            raise unknown_name("check", wanted, [*FAMILIES, *checks])
    for dtype in options.dtypes:
        if tasks and all(task.dtype != dtype for task in tasks):
            raise unknown_name("dtype", dtype, [task.dtype for task in tasks])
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


def without_repeated_skips(tasks: list[Task]) -> list[Task]:
    """An absent backend is reported once for each check, and not for each dtype too."""
    kept: dict[object, Task] = {}
    for task in tasks:
        is_absent = task.device is None
        key = (task.op, task.kernel, task.backend, task.check) if is_absent else task.id
        kept.setdefault(key, task)
    return list(kept.values())
