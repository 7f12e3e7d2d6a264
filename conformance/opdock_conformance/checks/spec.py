"""What a check of an op is: an id, its cases, a function, and where it applies."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from opdock import ChainStep
from opdock.extend.testing import Request
from opdock_conformance.sampling.budget import Standing
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject

Cases = Callable[[Subject], Iterable[Request | Case]]

# How far down a kernel's dtypes a check goes in the quick profile.
FIRST_DTYPE = Standing.FIRST_DTYPE
EVERY_DTYPE = Standing.OTHER_DTYPE
EVERY_TYPE = Standing.OTHER_TYPES


@dataclass(frozen=True)
class CheckSpec:
    id: str
    run: Callable[[Subject, Case], None]
    cases: Cases
    _: KW_ONLY
    when: Callable[[Subject], object] = lambda subject: True
    """Whether the op and the kernel have what it tests."""
    reach: Standing | Callable[[Subject], Standing | None] | None = FIRST_DTYPE
    """None leaves it to the full profile, where every check reaches at least every dtype."""
    on_runtimes: Standing | None = EVERY_TYPE
    """A further limit in the quick profile for a runtime, whose conversions are slow."""
    traces: bool = False
    """A trace costs as much as a hundred eager cases, so such a check runs few."""
    seeks: Sequence[str] = ()
    """As `Exam.seeks`. It ends at an expected failure that covers them all."""
    seeks_races: bool = False
    may_be_empty: bool = False
    """The op may allow none of its cases. It is then skipped."""
    split: Callable[[Subject, Case], Iterable[Case]] | None = None
    """Turns each drawn case into the cases that run."""
    chains: Sequence[ChainStep] = ()
    """Fixed chains, which the judge of whole models tests in place of `run`."""

    def reaches(self, subject: Subject) -> bool:
        reach = self.reach(subject) if callable(self.reach) else self.reach
        if subject.is_full:
            return subject.standing <= max(reach or FIRST_DTYPE, EVERY_DTYPE)
        limits = [reach, self.on_runtimes] if subject.kernel.is_runtime else [reach]
        return all(limit is not None and subject.standing <= limit for limit in limits)
