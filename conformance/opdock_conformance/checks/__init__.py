"""The one list of checks behind the command, the pytest plugin and `check_kernel`."""

from opdock_conformance.checks import (
    from_plugins,
    gradients,
    inputs,
    modes,
    placement,
    randomness,
    raw_inputs,
    scenarios,
    shapes,
    state,
    values,
)
from opdock_conformance.checks.check import Check
from opdock_conformance.subject import Subject

_AGAINST_A_REFERENCE = (shapes, values, randomness, gradients, placement, state, inputs, modes)
# The runtime behind a kernel that runs only when named does its own placing and tracing.
_OF_RESULTS_ALONE = (shapes, values, randomness, gradients)
# These cost a runtime the most conversions, so it gets them only in the full profile.
_COSTLY_TO_CONVERT = ("values.threads", "gradients.sizes", "gradients.empty")


def checks_for(subject: Subject) -> dict[str, Check]:
    """The checks that apply to this kernel and these dtypes, by id."""
    modules = [scenarios, from_plugins]
    if subject.spec.reference and subject.kernel.only_when_named:
        modules = [*_OF_RESULTS_ALONE, *modules]
    elif subject.spec.reference:
        # Mistaken inputs come last, since they may damage the worker.
        modules = [*_AGAINST_A_REFERENCE, *modules, raw_inputs]
    return {
        check.id: check
        for module in modules
        for check in module.checks(subject)
        if _applies(check, subject)
    }


def _applies(check: Check, subject: Subject) -> bool:
    if check.version > subject.options.checks_version:
        return False
    if check.traces and subject.kernel.eager_only:
        return False
    if subject.kernel.only_when_named and not subject.is_full:
        is_later_gradient = check.id.startswith("gradients.") and not subject.is_first
        is_later_long = check.id == "values.long" and not subject.has_first_types
        if check.id in _COSTLY_TO_CONVERT or is_later_gradient or is_later_long:
            return False
    if not subject.has_first_types:
        return check.every_variant
    return check.every_dtype or subject.gets_every_case
