"""Finds a smaller recipe that still fails."""

from collections.abc import Callable
from typing import TypeVar

from opdock_conformance.sampling.cases import Recipe
from opdock_conformance.sampling.sampler import Sampler

T = TypeVar("T")


def shrink(
    sampler: Sampler, recipe: Recipe, found: T, attempt: Callable[[Recipe], tuple[Recipe, T] | None]
) -> T:
    """What `attempt` found in the smallest recipe that fails.

    `attempt` gives the recipe as it was drawn and its failure, or None if it passes or is invalid.
    """
    limit = sampler.max_shrink_attempts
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
