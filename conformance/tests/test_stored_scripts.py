"""Failure scripts from a release still run, and still fail for the same reason."""

import runpy
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("stored")


def test_a_script_that_holds_its_own_kernel_runs():
    with pytest.raises(AssertionError, match="h has no gradient"):
        runpy.run_path(STORED / "script-with-kernel-1.txt")
