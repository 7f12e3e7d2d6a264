"""Fixtures that several of the core's test files share."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stock():
    """Calls a function of `models_stock_program.py` in a process that cannot import opdock."""
    with runpy.run_path(str(Path(__file__).with_name("models_stock_program.py")))["Stock"]() as run:
        yield run
