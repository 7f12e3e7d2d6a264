"""Finds a smaller recipe that still fails."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from opdock import Schema
from opdock_conformance.sampling.recipes import Recipe, varied_attrs

T = TypeVar("T")

MAX_ATTEMPTS = 30
"""A count and not a time, so that one seed always gives one result."""


def shrink(schema: Schema, recipe: Recipe, found: T, attempt: Callable[[Recipe], T | None]) -> T:
    """`attempt` gives what it found if a recipe fails, and None if it passes or is invalid."""
    tried = [recipe]
    candidates = _smaller(schema, recipe)
    while len(tried) <= MAX_ATTEMPTS and (candidate := next(candidates, None)):
        if candidate not in tried:
            tried.append(candidate)
            if again := attempt(candidate):
                found, candidates = again, _smaller(schema, candidate)
    return found


def _smaller(schema: Schema, recipe: Recipe) -> Iterator[Recipe]:
    """The boldest steps first."""
    if recipe.script is not None:
        return
    sizes, defaults = recipe.sizes, {n: values[0] for n, values in varied_attrs(schema).items()}
    yield replace(recipe, attrs=defaults)
    for cap in (1, 2):
        yield replace(recipe, sizes={name: min(size, cap) for name, size in sizes.items()})
    for name, default in defaults.items():
        yield replace(recipe, attrs={**recipe.attrs, name: default})
    for name, size in sizes.items():
        for smaller in (1, size // 2, size - 1):
            if 1 <= smaller < size:
                yield replace(recipe, sizes={**sizes, name: smaller})
    if sizes and re.search(r"_\d+$", last := list(sizes)[-1]):
        yield replace(recipe, sizes={name: size for name, size in sizes.items() if name != last})
    yield replace(recipe, flavor="regular")
