"""What a check is: an id, the cases that it wants, and a function that fails by raising."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass

from opdock_conformance.sampling.cases import Case, Recipe
from opdock_conformance.subject import Subject


class Skip(Exception):
    """The check cannot run here."""


class NotApplicable(Exception):
    """This case has nothing for the check to judge, and does not count."""


@dataclass(frozen=True)
class Check:
    id: str
    run: Callable[[Subject, Case], None]
    recipes: Callable[[], Iterable[Recipe]]
    _: KW_ONLY
    version: int = 1
    """The first version of the checks that has this id."""
    every_dtype: bool = False
    """Whether the quick profile runs it for every dtype, and not only for the first."""
    every_variant: bool = False
    """It also runs for each value of the other type attributes."""
    traces: bool = False
    """Whether it traces. A trace costs as much as a hundred eager cases, so it runs few."""
    may_be_empty: bool = False
    """The op may allow none of its cases. It is then skipped."""
    split: Callable[[Subject, Case], Iterable[Case]] | None = None
    """Turns each drawn case into the cases that run."""

    def case_limit(self, subject: Subject) -> int | None:
        if not self.traces:
            return None
        return 3 if subject.is_full else 1
