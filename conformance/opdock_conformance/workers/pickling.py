"""Pickles users' code on its way between the parent and the workers."""

import functools
import io
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from opdock import ExpectedFailure
from opdock_conformance.errors import UsageError


def pickle_plugins(plugins: Sequence[object]) -> bytes:
    """Pickle them so that a new process can load them."""
    try:
        return _dumps(list(plugins))
    except Exception as error:
        raise UsageError(f"the kernel cannot be sent to a worker process: {error}") from error


def with_sealed_condition(entry: ExpectedFailure) -> ExpectedFailure:
    """The entry with its `when` pickled, so that the parent holds it and imports nothing."""
    if entry.when is None:
        return entry
    try:
        return replace(entry, when=_SealedCondition(_dumps(entry.when)))
    except Exception as error:
        raise UsageError(
            f"the `when` of the expected failure for {entry.op} cannot be pickled: {error}"
        ) from error


@dataclass(frozen=True)
class _SealedCondition:
    pickled: bytes

    def __call__(self, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> bool:
        return _load_condition(self.pickled)(attrs, inputs)


_load_condition: Callable[[bytes], Callable[..., bool]] = functools.cache(pickle.loads)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles by value the code of modules that a new process cannot import, such as a test's."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: set[ModuleType] = set()

    def reducer_override(self, obj: object) -> Any:
        module = None
        if isinstance(obj, ModuleType):
            module = obj
        elif isinstance(obj, FunctionType | type):
            module = sys.modules.get(obj.__module__)
        if module and module not in self.by_value and _cannot_be_imported(module):
            cloudpickle.register_pickle_by_value(module)
            self.by_value.add(module)
        return super().reducer_override(obj)


def _dumps(value: object) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _cannot_be_imported(module: ModuleType) -> bool:
    is_source = str(vars(module).get("__file__")).endswith(".py")
    if not is_source or module.__name__ not in sys.modules:
        return False
    return PathFinder.find_spec(module.__name__.partition(".")[0]) is None
