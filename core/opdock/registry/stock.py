"""What the registry asks of stock TensorFlow, which is loaded by the first question."""

from collections.abc import Mapping, Sequence

from opdock.contracts.kernel import Backend, Kernel
from opdock.declaration.op import Op

_found: set[tuple[object, ...]] = set()
"""The kernels that have been found. A miss is not kept: a library may add the kernel later."""


def op_names() -> list[str]:
    """Every op that TensorFlow knows."""
    from opdock.runtime import opdefs

    return opdefs.op_names()


def builder_class(name: str) -> type[Op] | None:
    """A builder made from the op's OpDef, or None if TensorFlow does not know the op."""
    from opdock.runtime import opdefs

    return opdefs.builder_class(name)


def native_kernel(op: str, backends: Sequence[Backend]) -> Kernel:
    """The kernel of an op that no plugin declares."""
    from opdock.runtime.tf_kernels import KernelTable

    table = KernelTable(op)
    served = [
        backend
        for backend in backends
        if any(table.registrations(op, kind, bridged=True) for kind in backend.device_types)
    ]
    # Ops with no kernel at all are rewritten or compiled away, so only TensorFlow can tell.
    names = tuple(backend.name for backend in served or backends)
    return Kernel.native(op, backends=names, xla=True)


def has_kernel(op: str, device_type: str, types: Mapping[str, str]) -> bool:
    """Whether TensorFlow has a kernel for these values of the op's type attributes."""
    from opdock.runtime.tf_kernels import KernelTable

    key = (op, device_type, *types.items())
    if key not in _found and KernelTable(op).has_kernel(op, device_type, types):
        _found.add(key)
    return key in _found


def has_device(device_type: str) -> bool:
    import tensorflow as tf

    return bool(tf.config.list_physical_devices(device_type))
