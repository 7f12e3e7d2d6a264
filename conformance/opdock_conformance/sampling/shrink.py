"""Finds a smaller recipe that still fails."""

from collections.abc import Callable
from typing import TypeVar

from opdock_conformance.sampling.cases import Recipe
from opdock_conformance.sampling.sampler import Sampler

T = TypeVar("T")

MAX_ATTEMPTS = 30
"""A count and not a time, so that one seed always gives one result."""
MAX_GENERATED_ATTEMPTS = 120
"""A generator's answers are shrunk one by one, which takes more steps."""


def shrink(
    sampler: Sampler, recipe: Recipe, found: T, attempt: Callable[[Recipe], tuple[Recipe, T] | None]
) -> T:
    """What `attempt` found in the smallest recipe that fails.

    `attempt` gives the recipe as it was drawn and its failure, or None if it passes or is invalid.
    """
    limit = MAX_ATTEMPTS if recipe.choices is None else MAX_GENERATED_ATTEMPTS
    tried = [recipe]
    candidates = sampler.smaller(recipe)
    while len(tried) <= limit and (candidate := next(candidates, None)):
        if candidate in tried:
            continue
        tried.append(candidate)
        if again := attempt(candidate):
            recipe, found = again
            candidates = sampler.smaller(recipe)
    return found
