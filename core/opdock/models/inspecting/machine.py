"""What stock TensorFlow can run on the devices of this process."""

import functools
from typing import Any

import tensorflow as tf

from opdock.contracts.kernel import BUILT_IN_BACKENDS, Kernel
from opdock.contracts.models import NodeRewrite
from opdock.errors import PlacementError
from opdock.models.graph.edges import attributes, call_of
from opdock.registry.registry import Registry
from opdock.runtime import devices
from opdock.runtime._tf_private import op_def
from opdock.runtime.tf_kernels import KernelTable

PYTHON_CALLS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
"""Such a node holds only a token, which stands for a function of the process that made it."""

# These have no kernel. A Session turns them into other ops, but a loaded function does not.
_RUNS_AS = {
    "AccumulateNV2": "AssignAdd",
    "NcclBroadcast": "_NcclBroadcastSend",
    "NcclReduce": "_NcclReduceSend",
}


def can_be_written(kernel: Kernel) -> bool:
    """Whether `port` may write this kernel into a file, which must run without opdock."""
    needs_opdock = not kernel.stock_ops or kernel.calls_python or kernel.eager_only
    return not (kernel.is_native or kernel.only_when_named or needs_opdock)


class LocalMachine:
    """The devices and kernels here. Each answer is worked out once, however many nodes ask."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.portable_ops = {k.op_name for k in registry.kernels() if can_be_written(k)}
        """The ops that a plugin has a kernel for that `port` may write."""
        self.registered_ops = self.portable_ops | {op.schema.name for op in registry.ops()}
        self._table = KernelTable()
        self._rewrites: dict[str, list[NodeRewrite]] = {}
        for _, rewrite in registry.collect("opdock_node_rewrites", NodeRewrite):
            self._rewrites.setdefault(rewrite.op, []).append(rewrite)
        self.device_types = functools.cache(self._device_types)
        self.definition = functools.cache(op_def)
        """Returns an op's OpDef, or None if TensorFlow does not know the op."""
        self._missing_kernel = functools.cache(self._find_missing_kernel)

    def rewrite_of(self, node: Any) -> NodeRewrite | None:
        """Return the rewrite that a plugin has for this node, if there is one."""
        for rewrite in self._rewrites.get(node.op, ()):
            if rewrite.when(attributes(node, self.registry)):
                return rewrite
        return None

    def missing_kernel(
        self, node: Any, is_compiled: bool = False, is_tf2: bool = False
    ) -> str | None:
        """Say why no kernel here runs a node of a known op, or return None if one does."""
        kinds = self.device_types("" if is_tf2 else node.device) or self.device_types("")
        op = node.op if is_tf2 or is_compiled else _RUNS_AS.get(node.op, node.op)
        types = tuple(
            (attr.name, tf.as_dtype(dtype).name)
            for attr in self.definition(node.op).attr
            if attr.type == "type" and (dtype := node.attr.get(attr.name, attr.default_value).type)
        )
        reasons = {kind: self._missing_kernel(op, types, kind, is_compiled) for kind in kinds}
        able = [kind for kind in kinds if reasons[kind] is None]
        if not able:
            reason = max(map(str, reasons.values()), key=len)  # The one that says the most.
            return reason.format(devices=" or ".join(kinds))
        if is_compiled:
            return None
        failures = [self._known_failure(node, kind) for kind in able]
        return failures[0] if all(failures) else None

    def _device_types(self, pin: str) -> tuple[str, ...]:
        """Return the types of the present devices that a pin may mean."""
        try:
            return tuple(sorted({device.device_type for device in devices.matching_devices(pin)}))
        except PlacementError:
            return ()

    def _find_missing_kernel(
        self, op: str, types: tuple[tuple[str, str], ...], device_type: str, is_compiled: bool
    ) -> str | None:
        native = self._native_kernel(op)
        if is_compiled:  # XLA has kernels of its own, and only plugins can tell which.
            if native is None:
                return None
            if not native.xla:
                return "its function is compiled, and XLA has no kernel for it"
        # TensorFlow's table is not enough, as it has stubs that only raise.
        backend = devices.backend_of(device_type, BUILT_IN_BACKENDS)
        if native and backend in BUILT_IN_BACKENDS and backend.name not in native.backends:
            return "no kernel on {devices}"
        if is_compiled or self._table.has_kernel(op, device_type, dict(types)):
            return None
        if not self._table.has_kernel(op, device_type):
            return "no kernel on {devices}"
        dtypes = " and ".join(dict.fromkeys(dtype for _, dtype in types))
        return f"no kernel for {dtypes} on {{devices}}"

    def _known_failure(self, node: Any, device_type: str) -> str | None:
        """Say why a kernel that exists would raise for this node, or return None."""
        if device_type == "CPU" and (rewrite := self.rewrite_of(node)):
            return rewrite.cpu_failure(attributes(node, self.registry))
        native = self._native_kernel(node.op)
        if native is None or not native.defects:
            return None
        backend = devices.backend_of(device_type, self.registry.backends())
        for defect in native.defects_in(call_of(node, self.registry), backend.name):
            if defect.kind == "error":
                return f"its kernel on {device_type} fails: {defect.reason}"
        return None

    def _native_kernel(self, op: str) -> Kernel | None:
        kernels = self.registry.kernels(op) if op in self.registered_ops else []
        return next((kernel for kernel in kernels if kernel.is_native), None)
