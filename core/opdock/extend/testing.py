"""The part of `opdock.extend` that drives sample generators and comparisons."""

from opdock.declaration.naming import free_name
from opdock.testing import numbers
from opdock.testing.comparisons import Expectation
from opdock.testing.domains import Values
from opdock.testing.draw import MAX_ELEMENTS, Request
from opdock.testing.mismatches import Mismatch, excess, mismatch_at, show
from opdock.testing.references import Arguments

__all__ = [
    "MAX_ELEMENTS",
    "Arguments",
    "Expectation",
    "Mismatch",
    "Request",
    "Values",
    "excess",
    "free_name",
    "mismatch_at",
    "numbers",
    "show",
]
