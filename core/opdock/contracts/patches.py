"""What a plugin changes in the modules that a program imports under `opdock run`."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class ImportPatch:
    """`apply` is called once with each of the named `modules` that the program imports.

    That happens after TensorFlow has been imported, and before the import statement returns.
    """

    modules: Collection[str]
    apply: Callable[[ModuleType], None]
