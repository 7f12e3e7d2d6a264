"""Says which results an expected failure names, and which of their failures it covers."""

import functools
import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet

from opdock import ExpectedFailure, Symptom
from opdock_conformance.results import Identity

_WILDCARDS = frozenset("*?[")


def matches(name: str, patterns: str) -> bool:
    plain, with_wildcards = _alternatives(patterns)
    return name in plain or any(fnmatchcase(name, pattern) for pattern in with_wildcards)


@functools.cache
def _alternatives(patterns: str) -> tuple[set[str], set[str]]:
    """Plain names are kept apart, since each worker would compile hundreds of them."""
    every = {patterns, *patterns.split()}
    with_wildcards = {pattern for pattern in every if _WILDCARDS.intersection(pattern)}
    return every - with_wildcards, with_wildcards


def holds_in(entry: ExpectedFailure, environment: Mapping[str, str]) -> bool:
    if not SpecifierSet(entry.tensorflow).contains(environment["tensorflow"], prereleases=True):
        return False
    conditions = (entry.environment or {}).items()
    return all(fnmatchcase(environment.get(key, ""), wanted) for key, wanted in conditions)


def names(entry: ExpectedFailure, task: Identity) -> bool:
    wanted_types = {name: v for name, v in (entry.attrs or {}).items() if name in task.types}
    return (
        matches(task.op, entry.op)
        and fnmatchcase(task.kernel, entry.kernel)
        and matches(task.backend, entry.backend)
        and matches(task.dtype, entry.dtype)
        and matches(task.check, entry.check)
        and _has_attrs(task.types, wanted_types)
        and task.id not in entry.except_for
    )


def covers(entry: ExpectedFailure, symptom: Symptom) -> bool:
    """Whether the entry covers this failure of a result that it names."""
    # A limit on a fact that this failure lacks, as a crash lacks a tensor, is met only if the
    # entry lists the failure's kind.
    facts = ((symptom.tensor, entry.tensor), (symptom.raised, entry.raises))
    return (
        matches(symptom.kind, entry.failure or "*")
        and all(matches(fact, limit) if fact else entry.failure for fact, limit in facts if limit)
        and re.search(entry.message, symptom.message, re.DOTALL) is not None
        and _has_attrs(symptom.attrs, entry.attrs or {})
        and _holds(lambda: entry.when is None or entry.when(symptom.attrs, symptom.inputs))
        and _holds(lambda: _is_small_enough(entry, symptom))
    )


def pattern(entry: ExpectedFailure) -> str:
    """The names of an entry, in the form of a result's id."""
    return "/".join([entry.op, entry.kernel, entry.backend, entry.dtype, entry.check])


def _is_small_enough(entry: ExpectedFailure, symptom: Symptom) -> bool:
    if entry.max_error is None:
        return True
    if symptom.kind != "value":
        return bool(entry.failure)
    bound = entry.max_error(symptom) if callable(entry.max_error) else entry.max_error
    return symptom.error <= bound


def _holds(condition: Callable[[], object]) -> bool:
    try:
        with np.errstate(all="ignore"):
            return bool(condition())
    except Exception:  # Such as for a case with no inputs yet. The failure is then reported.
        return False


def _has_attrs(attrs: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(name in attrs and _plain(attrs[name]) == _plain(wanted[name]) for name in wanted)


def _plain(value: Any) -> Any:
    """An attribute's value in one form, whether it came from TOML, a plugin or the sampler."""
    if isinstance(value, list | tuple):
        return [_plain(element) for element in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating):
        return float(np.float32(value))  # TensorFlow's float attributes have this precision.
    return getattr(value, "name", value)  # A dtype, numpy's or TensorFlow's.
