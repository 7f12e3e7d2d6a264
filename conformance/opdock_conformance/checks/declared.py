"""The checks that plugins add through `opdock_checks`."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock import Check, Kernel, Op
from opdock_conformance.checks.probe import Probe
from opdock_conformance.sampling.cases import Case, draw
from opdock_conformance.sampling.recipes import Recipe, Recipes
from opdock_conformance.subject import Subject


@dataclass(frozen=True)
class Trial:
    """The `opdock.Trial` that a plugin's check gets."""

    builder: Op
    kernel: Kernel
    dtype: str
    rng: np.random.Generator
    _subject: Subject

    def inputs(self, attrs: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
        base = Recipes(self._subject, "trial").default()
        seed = int(self.rng.integers(2**31))
        recipe = replace(
            base, seed=seed, attrs={**base.attrs, **attrs}, sizes={**base.sizes, **sizes}
        )
        self._subject.note(attrs)
        return dict(draw(self._subject, recipe).inputs)

    def run(self, op: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        return self._subject.run(op, attrs, inputs)


def probes(subject: Subject) -> Iterator[Probe]:
    for _, check in subject.registry.collect("opdock_checks", Check):
        if subject.schema.name in check.ops:
            yield Probe(check.id, functools.partial(_run, check=check), _recipes)


def _recipes(subject: Subject, recipes: Recipes) -> list[Recipe]:
    return [Recipe(recipes.default().seed, script="")]


def _run(subject: Subject, case: Case, check: Check) -> None:
    check.run(Trial(subject.builder({}), subject.kernel, subject.dtype, case.rng(0), subject))
