"""The one list of checks behind the command, the pytest plugin and `check_kernel`."""

from opdock_conformance.checks import (
    declared,
    gradients,
    inputs,
    modes,
    placement,
    scenarios,
    shapes,
    state,
    values,
)
from opdock_conformance.checks.probe import Probe
from opdock_conformance.subject import Subject

_AGAINST_A_REFERENCE = (shapes, values, gradients, placement, state, inputs, modes)


def probes_for(subject: Subject) -> dict[str, Probe]:
    """The checks that apply to this kernel and dtype, by id."""
    modules = (*(_AGAINST_A_REFERENCE if subject.spec.reference else ()), scenarios, declared)
    return {
        probe.id: probe
        for module in modules
        for probe in module.probes(subject)
        if probe.every_dtype or subject.is_thorough
    }
