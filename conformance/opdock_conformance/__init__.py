"""The conformance kit: it proves a kernel's shapes, values, gradients and device placement."""

from opdock_conformance.api import ConformanceError, check_kernel, conform
from opdock_conformance.model.reproduction import reproduce_node
from opdock_conformance.reproduction import reproduce
from opdock_conformance.results import Report, Result

__all__ = [
    "ConformanceError",
    "Report",
    "Result",
    "check_kernel",
    "conform",
    "reproduce",
    "reproduce_node",
]
