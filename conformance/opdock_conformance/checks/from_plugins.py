"""The checks that plugins add through `opdock_checks`."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import opdock
from opdock import Kernel, Op
from opdock_conformance.checks.check import Check
from opdock_conformance.sampling.cases import Case, Recipe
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
        sampler = self._subject.sampler
        base = sampler.few()[0]
        recipe = replace(
            base,
            seed=int(self.rng.integers(2**31)),
            attrs={**base.attrs, **attrs},
            sizes={**base.sizes, **sizes},
        )
        self._subject.note(attrs)
        return dict(sampler.draw(recipe).inputs)

    def run(self, op: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        return self._subject.run(op, attrs, inputs)


def checks(subject: Subject) -> Iterator[Check]:
    registry, kernel = subject.registry, subject.kernel
    for plugin, check in registry.collect("opdock_checks", opdock.Check):
        # Another plugin's check may trace the op among others, which a runtime cannot serve.
        if kernel.only_when_named and plugin is not registry.owner(kernel):
            continue
        if check.dtypes is not None and subject.dtype not in check.dtypes:
            continue
        if subject.schema.name in check.ops:
            yield Check(
                check.id,
                functools.partial(_run, check=check),
                functools.partial(_recipes, subject, check.id),
                version=check.checks_version,
                every_dtype=check.every_dtype,
            )


def _recipes(subject: Subject, purpose: str) -> list[Recipe]:
    return [Recipe(int(subject.sampler.rng(purpose).integers(2**31)), scenario="")]


def _run(subject: Subject, case: Case, check: opdock.Check) -> None:
    check.run(Trial(subject.builder({}), subject.kernel, subject.dtype, case.rng(0), subject))
