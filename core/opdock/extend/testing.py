"""The part of `opdock.extend` that drives sample generators and comparisons."""

from opdock.contracts.expected import FailureKind
from opdock.declaration.naming import free_name
from opdock.testing import numbers
from opdock.testing.comparisons import Expectation, allowance
from opdock.testing.domains import Values
from opdock.testing.draw import MAX_ELEMENTS, MAX_GIVEN_ELEMENTS, MAX_RANK, Request, RunOp, TooLarge
from opdock.testing.mismatches import (
    Mismatch,
    NotClose,
    allowing,
    excess,
    mismatch_at,
    show,
    typical_size,
)
from opdock.testing.references import Arguments
from opdock.testing.rows import ROW_CHANGES, row_change_in_words

__all__ = [
    "MAX_ELEMENTS",
    "MAX_GIVEN_ELEMENTS",
    "MAX_RANK",
    "ROW_CHANGES",
    "Arguments",
    "Expectation",
    "FailureKind",
    "Mismatch",
    "NotClose",
    "Request",
    "RunOp",
    "TooLarge",
    "Values",
    "allowance",
    "allowing",
    "excess",
    "free_name",
    "mismatch_at",
    "numbers",
    "row_change_in_words",
    "show",
    "typical_size",
]
