"""The sentences about a fault, which the terminal, JUnit and the pages share."""

from opdock_conformance.faults import NOT_FINITE, Fault
from opdock_conformance.reports.text import counted, listed
from opdock_conformance.results import Result


def headline(result: Result) -> str:
    return f"{(result.severity or result.status).upper()}  {result.fault or result.id}"


def facts(result: Result) -> str:
    """Such as `Relative error 0.25, on ordinary inputs.`"""
    if result.kit_error:
        return "It says nothing of the kernel."
    if error := relative_error(result):
        return f"Relative error {error}, on {result.needs} inputs."
    return f"On {result.needs} inputs."


def relative_error(result: Result) -> str:
    if result.relative_error is not None:
        return f"{result.relative_error:.2g}"
    is_unbounded = result.failure in NOT_FINITE or result.absolute_error
    return "unbounded" if is_unbounded else ""


def extent(fault: Fault) -> str:
    """Such as `3 results show it: values, shapes (float32, int32).`"""
    count = len({result.id for result in fault.results})
    checks, dtypes = (r.check for r in fault.results), (r.dtype for r in fault.results)
    verb = "shows" if count == 1 else "show"
    return f"{counted(count, 'result')} {verb} it: {listed(checks)} ({listed(dtypes)})."


def account(fault: Fault) -> str:
    """All that there is to say below the headline."""
    lead = fault.lead
    return "\n".join([lead.describe(), facts(lead), f"This case is from {lead.id}", extent(fault)])


def ulps(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{round(value, 3):.3g}"
