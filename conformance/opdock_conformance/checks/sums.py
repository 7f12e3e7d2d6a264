"""Finds the sizes over which an op sums, so that each such size is made long, and empty."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opdock.extend.testing import Request, numbers
from opdock.testing import IDENTICAL
from opdock_conformance.oracle.failures import KitError
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.request_maker import with_size
from opdock_conformance.subject.subject import Subject

_MARK = 13
"""The size that is looked at. All others are 2."""
_PROBES = 80
"""Enough that a choice of axes which a generator makes in a fifth of its calls is never missed."""
_FRUITLESS_PROBES = 24
"""An op that has summed in none of this many is taken not to sum."""


def long(subject: Subject) -> Iterator[Request]:
    yield from subject.requests.long()
    if subject.requests.may_sum and numbers.is_inexact(subject.dtype):
        for request, number in _summed_sizes(subject, subject.budget.count("long sums")):
            request = replace(request, values="positive")
            yield subject.requests.with_long_size(request, number, subject.requests.long_length)


def empty(subject: Subject) -> Iterator[Request]:
    yield from subject.requests.empty()
    if subject.spec.compare != IDENTICAL and not subject.sampler.is_elementwise:
        for request, number in _summed_sizes(subject, subject.budget.count("empty sums")):
            yield with_size(request, number, 0)


def _summed_sizes(subject: Subject, count: int) -> Iterator[tuple[Request, int]]:
    """Calls, each with the number of a size that it sums over. No two have the same layout."""
    requests, probes = subject.requests, 0
    layouts: set[object] = set()
    # A declaration has the same sizes in every call.
    most = _FRUITLESS_PROBES if subject.sampler.is_from_declaration else _PROBES
    for request in requests.in_succession("sums", _PROBES, max_rank=2):
        request = requests.with_all_sizes(request, 2)
        for number in range(requests.size_count(request)):
            probes += 1
            if len(layouts) >= count or probes > (most if layouts else _FRUITLESS_PROBES):
                return
            layout = _layout_if_summed(subject, with_size(request, number, _MARK))
            if layout and layout not in layouts:
                layouts.add(layout)
                yield request, number


def _layout_if_summed(subject: Subject, request: Request) -> object:
    """Where the marked axis lies in the inputs, and how many results there are.

    None unless one slice of that axis reaches more than its own share of a result.
    """
    if not (case := subject.sampler.if_valid(request)):
        return None
    oracle, changed = Oracle(subject, case), {}
    marked = {k: a.shape.index(_MARK) for k, a in oracle.inputs.items() if _MARK in a.shape}
    for label, array in oracle.inexact_inputs.items():
        if label in marked and array.ndim > 1:  # A vector is summed in every long case.
            changed[label] = array.copy()
            np.moveaxis(changed[label], marked[label], 0)[_MARK // 2] += 4
    if not changed:
        return None
    try:
        before, after = oracle.expected, oracle.evaluate(changed)
    except KitError:  # The checks of values report it.
        return None
    reached = (
        np.mean(np.ma.filled(before[label] != after[label], False))
        for label in before
        if before[label].size and before[label].shape == after[label].shape
    )
    if max(reached, default=0) <= 2 / _MARK:
        return None
    return (*marked.items(), *(array.size for array in before.values()))
