"""The module paths that stored builders and failure scripts name, and where they lead."""

import importlib
import sys

_CURRENT_PATHS = {
    "attrs": "declaration.attrs",
    "autograph": "declaration.autograph",
    "builder": "declaration.op",
    "dtypes": "declaration.dtypes",
    "inst": "declaration.inst",
    "kernel": "contracts.kernel",
    "models.report": "contracts.model_report",
    "models.specs": "contracts.models",
    "runtime.xla": "authoring.xla",
    "schema": "declaration.schema",
    "shapes": "declaration.shapes",
    "specs": "contracts.judging",
    "tensors": "declaration.tensors",
    "validation": "declaration.invocation",
}


def register() -> None:
    """Make each stored path importable."""
    for stored, current in _CURRENT_PATHS.items():
        sys.modules[f"opdock.{stored}"] = importlib.import_module(f"opdock.{current}")
