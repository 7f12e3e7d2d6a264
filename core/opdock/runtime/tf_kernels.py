"""TensorFlow's table of kernels: which ops it can run on which device, and with which dtypes."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

import tensorflow as tf

from opdock.runtime import _tf_private

BRIDGED_PRIORITY = -1
"""The priority under which the bridge registers its kernels, and by which they are recognised."""


@dataclass(frozen=True)
class Registration:
    """One kernel in the table."""

    dtypes: Mapping[str, frozenset[str]]
    """The dtypes that it takes, for each type attribute that it constrains."""

    def takes(self, types: Mapping[str, str]) -> bool:
        return all(dtype in self.dtypes.get(name, [dtype]) for name, dtype in types.items())


class KernelTable:
    """The table as it is now. Loading an op library or `opdock.install` adds to it."""

    def __init__(self, op: str | None = None) -> None:
        """Read one op's kernels, or all. TensorFlow goes through the whole table in either case."""
        if op is None:
            found = _tf_private.get_all_registered_kernels()
        else:
            found = _tf_private.get_registered_kernels_for_op(op)
        self._definitions = collections.defaultdict(list)
        for definition in found.kernel:
            if not definition.label:  # Only a node that names the label gets such a kernel.
                self._definitions[definition.op].append(definition)

    def registrations(self, op: str, device_type: str, bridged: bool = False) -> list[Registration]:
        """The op's kernels for a type of device. Those of the bridge count only if `bridged`."""
        return [
            Registration(
                {
                    constraint.name: frozenset(
                        tf.as_dtype(dtype).name for dtype in constraint.allowed_values.list.type
                    )
                    for constraint in definition.constraint
                }
            )
            for definition in self._definitions.get(op, ())
            if definition.device_type in (device_type, "DEFAULT")
            if bridged or definition.priority != BRIDGED_PRIORITY
        ]

    def has_kernel(self, op: str, device_type: str, types: Mapping[str, str] | None = None) -> bool:
        """Whether TensorFlow has a kernel for these values of the op's type attributes."""
        return any(kernel.takes(types or {}) for kernel in self.registrations(op, device_type))
