"""Runs one case again, as the scripts in reports do."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import opdock
from opdock import Registry
from opdock.extend.testing import Values
from opdock_conformance.options import DeclaredTolerance, Options, Profile
from opdock_conformance.results import Task
from opdock_conformance.sampling.cases import Case, Flavor, Recipe

if TYPE_CHECKING:
    from opdock_conformance.subjects import Subjects


def reproduce(
    *,
    op: str,
    kernel: str,
    check: str,
    dtype: str,
    device: str,
    seed: int,
    profile: Profile = "quick",
    attrs: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
    flavor: Flavor | Values = "regular",
    scenario: str | None = None,
    plugins: Sequence[object] | None = None,
    filled: Mapping[str, float] | None = None,
    types: Mapping[str, str] | None = None,
    details: Mapping[str, Any] | None = None,
    earlier: Sequence[tuple[str, str, Mapping[str, str]]] | None = None,
    run_seed: int = 0,
    tolerance: tuple[float, float] | None = None,
) -> None:
    """Run one case in this process, where a debugger can follow. The scripts in reports call it.

    If the case passes alone, its failure depended on earlier calls. Then `earlier`, the checks that
    ran before it with their dtypes, runs again from `run_seed`, and after them the whole check.
    `details` holds what only the kit reads.
    """
    # Deferred: these imports load TensorFlow.
    from opdock_conformance import devices
    from opdock_conformance.checks import checks_for
    from opdock_conformance.subjects import Subjects

    devices.configure()
    registry = opdock.default_registry() if plugins is None else Registry(plugins)
    backend, device = devices.find(device, registry)
    tolerances = (DeclaredTolerance(op, dtype, *tolerance),) if tolerance else ()
    subjects = Subjects(registry, Options(profile=profile, seed=run_seed, tolerances=tolerances))
    task = Task(
        id="",
        plugin="",
        op=op,
        kernel=kernel,
        backend=backend.name,
        dtype=dtype,
        types=dict(types or {}),
        check=check,
        device=device,
    )
    subject = subjects.of_task(task)

    details = details or {}
    given = Case(Recipe(seed), attrs or {}, inputs or {})
    recipe = Recipe(
        seed,
        given.with_dtypes(subject.schema),
        sizes or {},
        flavor,
        scenario,
        filled or {},
        target=details.get("target"),
        choices=details.get("choices"),
    )
    if inputs is None:
        case = subject.sampler.draw(recipe)
    else:
        is_elementwise, mistake = details.get("elementwise", False), details.get("mistake")
        case = replace(given, recipe=recipe, is_elementwise=is_elementwise, mistake=mistake)
    checks_for(subject)[check].run(subject, case)
    if earlier is not None:
        for name, its_dtype, its_types in earlier:
            update = {"check": name, "dtype": its_dtype, "types": dict(its_types)}
            with contextlib.suppress(Exception):  # Their own scripts show their failures.
                _run_whole(subjects, task.model_copy(update=update))
        _run_whole(subjects, task)


def _run_whole(subjects: "Subjects", task: Task) -> None:
    from opdock_conformance.assignment import Assignment
    from opdock_conformance.judge import Judge

    evidence = Judge(subjects).judge(Assignment(task))
    if evidence.result.status in ("failed", "crashed"):
        raise AssertionError(f"after earlier calls, {evidence.result.message}")
