"""Mistaken inputs are refused before the kernel sees them, and what the schema allows works."""

import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from opdock import Schema, SchemaError
from opdock_conformance import execution
from opdock_conformance.checks.check import Check
from opdock_conformance.compare import Failure
from opdock_conformance.oracle import Oracle
from opdock_conformance.sampling import mistakes
from opdock_conformance.sampling.cases import Case
from opdock_conformance.sampling.mistakes import Mistake
from opdock_conformance.subject import Subject

QUICK_TRACED_MISTAKES = 10


def checks(subject: Subject) -> Iterator[Check]:
    args, sampler = subject.schema.input_args.values(), subject.sampler
    if not subject.is_declared or not args:
        return
    kinds = {"shapes": mistakes.of_shapes, "dtypes": mistakes.of_dtypes}
    if any(arg.within or arg.size for arg in args):
        kinds["values"] = mistakes.of_values
    for name, kind in kinds.items():
        yield Check(f"inputs.{name}", functools.partial(_eager, kind=kind), sampler.few)
    if any(not arg.resource and not arg.size for arg in args):
        yield Check("inputs.traced", _traced, sampler.traced, traces=True)


def expect_refusal(mistake: Mistake, error: type[Exception], run: Callable[[], object]) -> None:
    try:
        run()
    except error:
        return
    except Exception as other:
        raise Failure(
            f"{mistake.what} raised {type(other).__name__}, expected {error.__name__}: {other}"
        ) from None
    raise Failure(f"{mistake.what} was accepted, expected {error.__name__}")


def _eager(subject: Subject, case: Case, kind: Callable[[Schema, Case], Iterator[Mistake]]) -> None:
    valid = execution.feed(subject, case)
    for mistake in kind(subject.schema, case):
        if mistake.is_refused:
            wrong = valid.replacing(mistake.arg, mistake.case.inputs[mistake.arg.name])
            expect_refusal(mistake, SchemaError, functools.partial(wrong.call, wrong.tensors))
        elif mistake.case.with_dtypes(subject.schema).get("T", subject.dtype) != subject.dtype:
            continue  # A valid call of another dtype, which this kernel need not serve.
        elif all(a.size for a in mistake.arg.elements(mistake.case.inputs[mistake.arg.name])):
            try:
                Oracle(subject, mistake.case).evaluate({})
                execution.eager(execution.feed(subject, mistake.case))
            except Exception as error:
                raise Failure(f"the schema allows {mistake.what}, but: {error}") from None


def _traced(subject: Subject, case: Case) -> None:
    """With not even ranks known, the graph's own assertions must refuse each mistake."""
    feed = execution.feed(subject, case)
    function = feed.function("nothing")
    function(feed.tensors)
    of_shapes = list(mistakes.of_shapes(subject.schema, case))
    order = case.rng(1).permutation(len(of_shapes))
    chosen = [of_shapes[i] for i in order[: None if subject.is_full else QUICK_TRACED_MISTAKES]]
    for mistake in [*mistakes.of_values(subject.schema, case), *chosen]:
        if mistake.is_refused and not mistake.arg.resource and not mistake.arg.size:
            wrong = feed.replacing(mistake.arg, mistake.case.inputs[mistake.arg.name])
            if wrong.tensors.keys() == feed.tensors.keys():
                run = functools.partial(function, wrong.tensors)
                expect_refusal(mistake, tf.errors.InvalidArgumentError, run)
