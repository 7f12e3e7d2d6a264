"""Chooses the one call on which an op's kernels are timed."""

import math
from dataclasses import replace

import numpy as np

from opdock import SchemaError
from opdock.extend.testing import MAX_GIVEN_ELEMENTS, Request
from opdock_conformance.errors import UsageError
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.planning.given_sizes import require_given_sizes
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject

ENOUGH_ELEMENTS = 2**19
"""In the inputs and outputs together: the work outweighs the call, and the reference is quick."""
_ROOM_BESIDE_GIVEN_SIZES = 2**23
_ROUND_SIZES = sorted(factor << power for factor in (2, 3) for power in range(1, 19))
_CANDIDATES = 32


def timed_call(subject: Subject) -> Case:
    """With the default attributes. The sizes that the user leaves open are one round number."""
    given = subject.options.sizes
    require_given_sizes([subject])
    plain = replace(_plainest(subject), is_given=True)
    size = _sensible_size(subject, plain)
    if given:
        plain = replace(plain, sizes=given)
        size = _size_beside_given(subject, plain, size)
    try:
        return subject.sampler.valid_case(_sized(subject, plain, size))
    except SchemaError as error:
        raise UsageError(f"no valid call has these sizes, and else {size}: {error}") from None


def _plainest(subject: Subject) -> Request:
    """A generator also draws rare features, broadcasts and calls that leave nothing to do."""
    if subject.sampler.is_from_declaration:
        # A bounded scalar is a length, such as the number of steps to run. It gets its limit.
        args = [arg for arg in subject.schema.input_args.values() if arg.within and arg.shapes]
        lengths = [arg.name for arg in args if not any(s.signature.text for s in arg.shapes)]
        return replace(subject.requests.plain(1)[0], filled=dict.fromkeys(lengths, math.inf))

    def oddness(request: Request) -> tuple[int, ...]:
        case = subject.sampler.if_valid(_sized(subject, request, _ROUND_SIZES[0]))
        if case is None:
            return (True,)
        draw = subject.sampler.outline(case.request)
        choices = [n for at, n in enumerate(draw.choices) if at not in draw.size_positions]
        is_optional, lacks_axes = bool(case.optional_because), len(draw.sizes) < 2
        return False, is_optional, _only_copies(Oracle(subject, case)), lacks_axes, sum(choices)

    return min(subject.requests.plain(_CANDIDATES), key=oddness)


def _only_copies(oracle: Oracle) -> bool:
    return any(
        np.array_equal(result.ravel(), array.ravel())
        for result in oracle.expected.values()
        for array in oracle.inputs.values()
    )


def _sensible_size(subject: Subject, plain: Request) -> int:
    """The first that gives enough elements, or the last that the op allows."""
    found, before = _ROUND_SIZES[0], 0
    for size in _ROUND_SIZES:
        elements = _elements(subject, _sized(subject, plain, size))
        if elements > before:
            found, before = size, elements
        if elements >= ENOUGH_ELEMENTS:
            break
    return found


def _elements(subject: Subject, request: Request) -> int:
    """A declaration gives the outputs' sizes. For a generator, only the reference knows them."""
    if subject.sampler.is_from_declaration:
        return subject.sampler.outline(request).elements
    case = subject.sampler.if_valid(request)
    arrays = [*case.arrays, *Oracle(subject, case).expected.values()] if case else []
    return sum(array.size for array in arrays)


def _size_beside_given(subject: Subject, plain: Request, sensible: int) -> int:
    least = _elements(subject, _sized(subject, plain, 1))
    room = min(least + _ROOM_BESIDE_GIVEN_SIZES, MAX_GIVEN_ELEMENTS)
    sizes = (size for size in reversed(_ROUND_SIZES) if size <= sensible)
    return next((n for n in sizes if _elements(subject, _sized(subject, plain, n)) <= room), 1)


def _sized(subject: Subject, request: Request, size: int) -> Request:
    """With this for each size that it does not name."""
    small = replace(request, sizes=dict.fromkeys(request.sizes, 1), other_sizes=1)
    count = len(subject.sampler.outline(small).sizes)
    return replace(request, sizes={**dict.fromkeys(range(count), size), **request.sizes})
