"""The hooks of the `standard` plugin."""

import importlib
import pkgutil

from opdock import ExpectedFailure, OpSpec, hookimpl
from opdock_standard import ops
from opdock_standard.family import Family


@hookimpl
def opdock_ops() -> list[OpSpec]:
    return [spec for family in families() for spec in family.specs]


@hookimpl
def opdock_expected_failures() -> list[ExpectedFailure]:
    return [entry for family in families() for entry in family.expected_failures]


def families() -> list[Family]:
    """The `family` of each module in `ops`."""
    names = (module.name for module in pkgutil.iter_modules(ops.__path__))
    return [importlib.import_module(f"{ops.__name__}.{name}").family for name in names]
