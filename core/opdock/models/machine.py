"""What stock TensorFlow can run on the devices of this process."""

import collections
import functools
from typing import Any

import tensorflow as tf

from opdock.bridge.capi import PRIORITY as BRIDGED
from opdock.contracts.kernel import BUILT_IN_BACKENDS, Kernel
from opdock.registry.registry import Registry
from opdock.runtime._tf_private import get_all_registered_kernels, op_def

PYTHON_CALLS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
"""Such a node holds only a token, which stands for a function of the process that made it."""

_BACKEND_OF = {kind: backend.name for backend in BUILT_IN_BACKENDS for kind in backend.device_types}


class Machine:
    """Each answer is worked out once, however many nodes ask."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.registered_ops = {op.schema.name for op in registry.ops()}
        self.registered_ops |= {kernel.op_name for kernel in registry.kernels()}
        self._devices = [
            tf.DeviceSpec.from_string(d.name) for d in tf.config.list_logical_devices()
        ]
        # Read once, since asking TensorFlow for one op's kernels also goes through them all.
        self._kernels = collections.defaultdict(list)
        for kernel in get_all_registered_kernels().kernel:
            if kernel.priority != BRIDGED:
                self._kernels[kernel.op].append(kernel)
        self.device_types = functools.cache(self._device_types)
        self.knows = functools.cache(lambda op: op_def(op) is not None)
        self._missing_kernel = functools.cache(self._find_missing_kernel)

    def missing_kernel(self, node: Any, is_compiled: bool = False) -> str | None:
        """Why a node of a known op has no kernel here, or None if it has one."""
        dtype = node.attr["T"].type if "T" in node.attr else 0
        kinds = self.device_types(node.device) or self.device_types("")
        return self._missing_kernel(node.op, dtype, kinds, is_compiled)

    def _device_types(self, pin: str) -> tuple[str, ...]:
        """The types of the present devices that a pin may mean."""
        try:
            wanted = tf.DeviceSpec.from_string(pin)
        except (ValueError, IndexError):
            return ()
        # A process that is in no cluster is task 0 of the job localhost.
        local = tf.DeviceSpec(job="localhost", replica=0, task=0)
        present = (local.make_merged_spec(device) for device in self._devices)
        return tuple(sorted({d.device_type for d in present if d.make_merged_spec(wanted) == d}))

    def _find_missing_kernel(
        self, op: str, dtype: int, kinds: tuple[str, ...], is_compiled: bool
    ) -> str | None:
        kernels = self.registry.kernels(op) if op in self.registered_ops else []
        native = next((kernel for kernel in kernels if kernel.is_native), None)
        if is_compiled:  # XLA has kernels of its own, and only plugins can tell which.
            if native is None:
                return None
            if not native.xla:
                return "its function is compiled, and XLA has no kernel for it"
        served = [kind for kind in kinds if _serves(native, kind)]
        devices = {*served, "DEFAULT"} if served else ()
        present = [kernel for kernel in self._kernels[op] if kernel.device_type in devices]
        if (is_compiled and served) or any(_takes(kernel, dtype) for kernel in present):
            return None
        for_dtype = f"for {tf.as_dtype(dtype).name} " if present else ""
        return f"no kernel {for_dtype}on {' or '.join(kinds)}"


def _takes(kernel: Any, dtype: int) -> bool:
    allowed = (each.allowed_values.list.type for each in kernel.constraint if each.name == "T")
    return not dtype or all(dtype in types for types in allowed)


def _serves(native: Kernel | None, device_type: str) -> bool:
    """TensorFlow's own table is not enough: it has stubs."""
    backend = _BACKEND_OF.get(device_type)
    return native is None or backend is None or backend in native.backends
