"""Runs one case again, as the scripts in reports do."""

from collections.abc import Mapping, Sequence
from typing import Any

import opdock
from opdock import Registry
from opdock_conformance.options import Options, Profile
from opdock_conformance.sampling.cases import Case, draw
from opdock_conformance.sampling.recipes import Flavor, Recipe
from opdock_conformance.subject import Subject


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
    flavor: Flavor = "regular",
    scenario: str | None = None,
    plugins: Sequence[object] | None = None,
    filled: Mapping[str, float] | None = None,
) -> None:
    """Run one case in this process, where a debugger can follow. The scripts in reports call it."""
    from opdock_conformance import devices
    from opdock_conformance.checks import probes_for
    from opdock_conformance.judge import find_kernel

    devices.configure()
    registry = opdock.default_registry() if plugins is None else Registry(plugins)
    backend, device = devices.find(device, registry)
    found = find_kernel(registry, op, kernel, backend.name, dtype)
    subject = Subject(registry, found, dtype, device, Options(profile=profile))
    given = Case(Recipe(seed), attrs or {}, inputs or {})
    typed = given.with_dtypes(subject.schema)
    recipe = Recipe(seed, typed, sizes or {}, flavor, scenario, filled or {})
    case = draw(subject, recipe) if inputs is None else Case(recipe, given.attrs, inputs)
    probes_for(subject)[check].run(subject, case)
