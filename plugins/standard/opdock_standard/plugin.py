"""The hooks of the `standard` plugin."""

import importlib
import pkgutil
from types import ModuleType

from opdock import Check, ExpectedFailure, OpSpec, hookimpl
from opdock_standard import defects, ops
from opdock_standard.family import Family


@hookimpl
def opdock_ops() -> list[OpSpec]:
    return [spec for family in families() for spec in family.specs]


@hookimpl
def opdock_checks() -> list[Check]:
    return [check for family in families() for check in family.checks]


@hookimpl
def opdock_expected_failures() -> list[ExpectedFailure]:
    return [entry for module in _modules(defects) for entry in module.defects.expected_failures]


def families() -> list[Family]:
    """The `family` of each module in `ops`."""
    return [module.family for module in _modules(ops)]


def _modules(package: ModuleType) -> list[ModuleType]:
    names = (module.name for module in pkgutil.iter_modules(package.__path__))
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]
