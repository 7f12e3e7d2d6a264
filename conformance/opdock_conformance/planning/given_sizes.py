"""Refuses a `--size` that no op has, or that makes too large a call."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from opdock.extend.testing import MAX_GIVEN_ELEMENTS
from opdock_conformance.errors import UsageError
from opdock_conformance.sampling.from_declaration import all_size_names, has_size
from opdock_conformance.subject.subject import Subject


def require_given_sizes(subjects: Sequence[Subject]) -> None:
    """Each size must belong to one of these subjects, which share their options."""
    named = [subject for subject in subjects if subject.sampler.is_from_declaration]
    for name in subjects[0].options.sizes:
        if not any(has_size(subject.schema, name) for subject in named):
            names = sorted({name for subject in named for name in all_size_names(subject.schema)})
            present = ", ".join(names) or "none, since no op's cases come from a declaration"
            raise UsageError(f"--size {name}: no selected op has this size (sizes: {present})")
    for subject in named:
        for request in itertools.islice(subject.requests.given(), 1):
            smallest = subject.sampler.outline(replace(request, other_sizes=1))
            if smallest.elements > MAX_GIVEN_ELEMENTS:
                limit = f"expected at most {MAX_GIVEN_ELEMENTS:,} elements in all its tensors"
                raise UsageError(f"--size gives {subject.schema.name} too large a call, {limit}")
