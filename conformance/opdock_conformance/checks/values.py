"""Outputs and changed variables, compared with the reference's."""

from collections.abc import Iterator

from opdock import Tolerance
from opdock.extend.testing import numbers
from opdock_conformance import execution
from opdock_conformance.checks.check import Check
from opdock_conformance.compare import Failure, Observation
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject import Subject
from opdock_conformance.verdict import check_results

RACE_RUNS = 4
REPEAT_TURNS = (1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0)
"""Which of two sets of data each later call gets. An allocator's cycle must not match the order."""


def checks(subject: Subject) -> Iterator[Check]:
    sampler, inputs = subject.sampler, subject.schema.input_args.values()
    yield Check("values", _values, sampler.values, every_dtype=True, every_variant=True)
    yield Check("values.repeat", _repeat, sampler.few)
    # Another float type changes the arithmetic, where another index type changes only the reading.
    varies_a_float = any(map(numbers.is_inexact, subject.types.values()))
    yield Check(
        "values.edges",
        _values,
        sampler.edges,
        version=2,
        every_dtype=True,
        every_variant=varies_a_float or _changes_the_output_type(subject),
        may_be_empty=True,
    )
    if any(map(subject.is_inexact, inputs)):
        yield Check(
            "values.special",
            _values,
            sampler.special,
            version=2,
            every_dtype=True,
            every_variant=varies_a_float,
            may_be_empty=True,
        )
    yield Check(
        "values.sizes",
        _values,
        sampler.vector_sizes,
        version=2,
        every_dtype=True,
        may_be_empty=True,
    )
    is_low_precision = numbers.is_low_precision(subject.dtype) or any(
        map(numbers.is_low_precision, subject.types.values())
    )
    yield Check(
        "values.long",
        _values,
        sampler.long,
        version=2,
        every_dtype=is_low_precision,
        every_variant=is_low_precision or subject.dtype == "float32",
        may_be_empty=True,
    )
    yield Check("values.threads", _races, sampler.sharded, version=2, may_be_empty=True)


def observed(subject: Subject, case: Case) -> tuple[Oracle, Observation]:
    """The reference's side of a case and the kernel's results. `shapes` may have run it before."""
    earlier: tuple[Oracle, Observation] | None = subject.memo.pop(observation_key(case), None)
    if earlier and earlier[0].case.recipe == case.recipe:
        return earlier
    return Oracle(subject, case), execution.results(subject, case)


def observation_key(case: Case) -> object:
    return "observation", case.recipe.seed


def between_modes(subject: Subject, dtype: str) -> Tolerance:
    """The tolerance between two runs of one kernel, which both round."""
    return Tolerance(*(2 * bound for bound in subject.tolerance(dtype)))


def _changes_the_output_type(subject: Subject) -> bool:
    return any(arg.dtype in subject.types for arg in subject.schema.output_args.values())


def _values(subject: Subject, case: Case) -> None:
    check_results(*observed(subject, case))


def _repeat(subject: Subject, case: Case) -> None:
    """Alternate between the case and other data of its shapes: nothing carries over between calls.

    The calls follow each other directly, so that new inputs get the addresses of freed ones, which
    is what a faulty cache of weights goes by. Equal results for equal data are judged once.
    """
    first, got = observed(subject, case)
    check_results(first, got)
    other = subject.sampler.redrawn(case, 1)
    oracles = [first, Oracle(subject, other) if other else first]
    judged = {(0, _content(got))}
    turns = REPEAT_TURNS if subject.options.checks_version >= 2 else (1, 0)
    later = [(turn, execution.results(subject, oracles[turn].case)) for turn in turns]
    for turn, got in later:
        if (turn, _content(got)) not in judged:
            judged.add((turn, _content(got)))
            try:
                check_results(oracles[turn], got)
            except Failure as failure:
                raise failure.prefixed("after an earlier call") from None


def _races(subject: Subject, case: Case) -> None:
    """A race shows only in some runs. Results that equal an earlier run's are not judged again."""
    oracle, judged = Oracle(subject, case), set()
    for _ in range(RACE_RUNS):
        got = execution.results(subject, case)
        content = _content(got)
        if content not in judged:
            check_results(oracle, got)
            judged.add(content)


def _content(got: Observation) -> tuple[bytes, ...]:
    return tuple(array.tobytes() for array in got.values())
