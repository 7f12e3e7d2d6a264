"""What a check is: an id, the cases that it wants, and a function that fails by raising."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from opdock_conformance.sampling.cases import Case
from opdock_conformance.sampling.recipes import Recipe, Recipes
from opdock_conformance.subject import Subject


class Skip(Exception):
    """The check cannot run here."""


@dataclass(frozen=True)
class Probe:
    id: str
    run: Callable[[Subject, Case], None]
    recipes: Callable[[Subject, Recipes], Iterable[Recipe]]
    every_dtype: bool = False
    """Otherwise the quick profile runs it for one dtype."""
    traces: bool = False
    """A trace costs as much as a hundred eager cases, so it stops after few valid ones."""
    may_be_empty: bool = False
    """The op may allow none of its cases."""

    def limit(self, subject: Subject) -> int | None:
        return (3 if subject.is_full else 1) if self.traces else None


def rich(subject: Subject, recipes: Recipes, start: int = 0) -> list[Recipe]:
    every = list(recipes.rich())
    return every[start:] + every[:start]


def few(subject: Subject, recipes: Recipes) -> Iterator[Recipe]:
    yield recipes.default()
    yield from recipes.together() if subject.is_full else recipes.random(1)
