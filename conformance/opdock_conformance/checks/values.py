"""Outputs and changed variables, compared with the reference's."""

from opdock import Tolerance
from opdock.extend.testing import row_change_in_words
from opdock_conformance.execution.feed import results, results_in_junk
from opdock_conformance.oracle.failures import NotApplicable, saying
from opdock_conformance.oracle.outputs import check_results
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject


def between_modes(subject: Subject, dtype: str) -> Tolerance:
    """The tolerance between two runs of one kernel, which both round."""
    return Tolerance(*(2 * bound for bound in subject.tolerance(dtype)))


def right_results(subject: Subject, case: Case) -> None:
    oracle = Oracle(subject, case)
    check_results(oracle, results_in_junk(oracle))


def far_from_ordinary(subject: Subject, case: Case) -> None:
    """Where the results fit their dtypes. The comparison allows for their conditioning."""
    oracle, got = Oracle(subject, case), results(subject, case)
    if not oracle.fits_dtypes_of(got):
        raise NotApplicable("the results are not finite")
    targets = " and ".join(case.request.targets)
    how = row_change_in_words(case.request.rows, subject.dtype)
    with saying(f"{{}} ({targets} {how})" if how else "{}"):
        check_results(oracle, got)
