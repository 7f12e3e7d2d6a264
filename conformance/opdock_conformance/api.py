"""The kit as Python functions."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import opdock
from opdock import Kernel, OpdockError, OpSpec
from opdock_conformance import faults
from opdock_conformance.options import Options
from opdock_conformance.reports import wording
from opdock_conformance.results import Report
from opdock_conformance.runner import Run

MAX_SHOWN = 5


class ConformanceError(OpdockError, AssertionError):
    """A kernel failed, or was not tested. `report` has every result."""

    def __init__(self, report: Report) -> None:
        found = faults.unexpected(faults.completed(report.results))
        shown = [f"{wording.headline(f.lead)}\n{wording.account(f)}" for f in found[:MAX_SHOWN]]
        shown += [f"{r.id}: {r.message}" for r in report.failures if not r.findings][:MAX_SHOWN]
        super().__init__("\n\n".join([report.summary(), *report.problems, *shown]))
        self.report = report


def conform(*, extra_plugins: Sequence[object] = (), **options: Any) -> Report:
    """Run the kit as `opdock conform` does, and return the report, whether or not it is `ok`.

    `options` are the command's, such as `op="Relu"` or `update_expected=True`. `inputs` is
    `--input`, and may be shapes by name. `model` may be a Keras model or a concrete function, and
    `data` an array or arrays by name. `extra_plugins` are objects with hooks that are not
    installed. A file that cannot be written after the run is one of the report's `problems`.
    """
    plugins = [*opdock.installed_plugins(), *extra_plugins] if extra_plugins else None
    with _with_a_saved_model(options) as named, Run(Options.checked(named), plugins) as run:
        report = run.complete()
        unwritten = run.write(report)
    run.interruption.resume()
    return report.changed(problems=[*report.problems, *unwritten])


@contextlib.contextmanager
def _with_a_saved_model(options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A model that is in memory reaches the workers as a SavedModel."""
    model = options.get("model")
    if model is None or isinstance(model, str | os.PathLike):
        yield options
        return
    from opdock.extend.models import checked_shapes, export  # Deferred: it loads TensorFlow.

    with tempfile.TemporaryDirectory(prefix="opdock-") as folder:
        is_keras = hasattr(model, "layers")
        name = re.sub(r"\W", "_", str(getattr(model, "name", "")))[:80] if is_keras else ""
        path, inputs = Path(folder, name or "function"), options.get("inputs", ())
        export(model, path, checked_shapes([inputs] if isinstance(inputs, str) else inputs))
        yield {**options, "model": path, "inputs": () if is_keras else inputs}


def check_kernel(
    kernel: Kernel,
    spec: OpSpec | None = None,
    *,
    extra_plugins: Sequence[object] = (),
    **options: Any,
) -> Report:
    """Test one kernel, and raise `ConformanceError` unless it passes. A new op needs its `spec`.

    `options` are those of `conform`, except `plugin` and `model`.
    """
    plugins = [*extra_plugins, _Local(kernel, spec)]
    report = conform(plugin="local", extra_plugins=plugins, **options)
    if not report.ok:
        raise ConformanceError(report)
    return report


# Stored failure scripts name this class by its path.
@dataclass(eq=False)
class _Local:
    kernel: Kernel
    spec: OpSpec | None

    def __post_init__(self) -> None:
        self.__name__ = "local"

    @opdock.hookimpl
    def opdock_ops(self) -> list[OpSpec]:
        return [self.spec] if self.spec else []

    @opdock.hookimpl
    def opdock_kernels(self) -> list[Kernel]:
        return [self.kernel]
