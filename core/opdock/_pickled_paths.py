"""The names in stored builders and failure scripts that have moved, and where they lead."""

import importlib
import sys
from types import ModuleType

# By the stored module, the modules that have its names now. They make up a builder, a kernel,
# a spec, and an op that was declared in the user's own file.
_MOVED = {
    "attrs": ["declaration.attrs"],
    "autograph": ["declaration.autograph"],
    "builder": ["declaration.op"],
    "dtypes": ["declaration.dtypes"],
    "inst": ["declaration.inst"],
    "kernel": ["contracts.kernel"],
    "runtime.xla": ["authoring.xla"],
    "schema": ["declaration.schema"],
    "shapes": ["declaration.shapes"],
    "specs": ["contracts.judging", "contracts.expected"],
    "tensors": ["declaration.tensors"],
    "validation": ["declaration.invocation"],
}


def register() -> None:
    for stored, homes in _MOVED.items():
        module = sys.modules[f"opdock.{stored}"] = ModuleType(f"opdock.{stored}")
        for home in homes:
            names = vars(importlib.import_module(f"opdock.{home}")).items()
            vars(module).update((name, value) for name, value in names if name[:2] != "__")
    # A stored kernel may hold its defects in a subclass of tuple that had this name.
    vars(sys.modules["opdock.contracts.defects"])["Defects"] = tuple
