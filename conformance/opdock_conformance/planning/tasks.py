"""Lists the tasks of a kernel: one for each check, device and choice of dtypes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from opdock import Backend, Kernel
from opdock_conformance.checks.op_exam import is_for
from opdock_conformance.checks.table import checks_for
from opdock_conformance.expected.known import Known
from opdock_conformance.planning.kernels import (
    can_be_judged,
    is_tensorflows,
    no_reference,
    plugin_of,
)
from opdock_conformance.results import Task
from opdock_conformance.sampling.budget import Standing
from opdock_conformance.subject import devices
from opdock_conformance.subject.dtypes import Variant
from opdock_conformance.subject.subjects import Subjects


@dataclass(frozen=True)
class Site:
    """Where a kernel runs."""

    backend: Backend
    device: str | None
    """None if this machine has no device of the backend."""

    @property
    def device_type(self) -> str:
        return self.backend.device_types[0]


class TaskLister:
    def __init__(self, subjects: Subjects, known: Known) -> None:
        self._subjects, self._known, self._registry = subjects, known, subjects.registry

    def tasks_of(self, kernel: Kernel, asked: Site | None) -> Iterator[Task]:
        for site in [asked] if asked else self._sites(kernel):
            for variant in self._subjects.variants(kernel, site.device_type):
                yield from self._of_variant(kernel, site, variant, is_asked=bool(asked))
            if asked and is_tensorflows(self._registry, kernel):
                yield from self._lacking(kernel, site)

    def _sites(self, kernel: Kernel) -> list[Site]:
        served = [b for b in self._registry.backends() if b.name in kernel.backends]
        sites = [Site(backend, next(iter(devices.of_backend(backend)), None)) for backend in served]
        if is_tensorflows(self._registry, kernel):
            # Nobody claimed that it runs on an absent device.
            return [site for site in sites if site.device]
        return sites

    def _of_variant(
        self, kernel: Kernel, site: Site, variant: Variant, is_asked: bool
    ) -> Iterator[Task]:
        if not can_be_judged(self._registry, kernel):
            reason = no_reference(kernel.op_name)
            yield self._task(kernel, site, variant, "values", skipped_because=reason)
            return
        unavailable = kernel.unavailable and kernel.unavailable()
        is_served = unavailable or self._serves(kernel, site, variant.types.get("T", variant.dtype))
        if not is_served and not is_asked:
            return
        skip: dict[str, Any] = {}
        if site.device is None:
            skip = {"skipped_because": f"there is no {site.device_type} device here"}
        elif unavailable:
            skip = {"skipped_because": unavailable}
        elif not is_served:
            reason = f"the kernel does not run on {site.device_type} with this dtype"
            skip = {"skipped_because": reason, "unsupported": True}

        subject = self._subjects.subject(kernel, variant, site.device or "")
        examples = [e for e, _ in self._known.examples(kernel.op_name) if e.dtype == variant.dtype]
        for check in checks_for(subject).values():
            if check.reaches(subject) or any(is_for(e, subject, check) for e in examples):
                alone = check.seeks_races and not (subject.is_stock or kernel.is_wrapper)
                yield self._task(kernel, site, variant, check.id, runs_alone=alone, **skip)

    def _lacking(self, kernel: Kernel, site: Site) -> Iterator[Task]:
        """A skipped task for each dtype that TensorFlow's CPU kernel has and this device lacks."""
        present = {variant.dtype for variant in self._subjects.variants(kernel, site.device_type)}
        for variant in self._subjects.variants(kernel, "CPU"):
            if variant.standing < Standing.OTHER_TYPES and variant.dtype not in present:
                yield self._task(
                    kernel,
                    site,
                    variant,
                    "values",
                    skipped_because=f"no kernel is registered for this dtype on {site.device_type}",
                    unsupported=True,
                    stands_for_all_checks=True,
                )

    def _serves(self, kernel: Kernel, site: Site, dtype: str) -> bool:
        registry, op = self._registry, kernel.op_name
        if is_tensorflows(registry, kernel):  # Its variants come from the device's kernel table.
            return True
        value_of_t = dtype if "T" in registry.op(op).schema.attributes else None
        chosen = registry.explain(op, site.backend.name, value_of_t, name=kernel.name, eager=True)
        return chosen.winner is kernel

    def _task(
        self, kernel: Kernel, site: Site, variant: Variant, check: str, **fields: Any
    ) -> Task:
        op = kernel.op_name
        return Task(
            id="/".join([op, kernel.name, site.backend.name, variant.name, check]),
            plugin=plugin_of(self._registry, kernel),
            op=op,
            op_family=self._registry.spec(op).family,
            kernel=kernel.name,
            backend=site.backend.name,
            dtype=variant.dtype,
            types=dict(variant.types),
            check=check,
            device=site.device,
            **fields,
        )
