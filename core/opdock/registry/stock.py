"""What the registry asks of stock TensorFlow. It is loaded by the first question."""

from collections.abc import Mapping


def has_kernel(op: str, device_type: str, types: Mapping[str, str] | None = None) -> bool:
    """Whether TensorFlow has a kernel for these values of the op's type attributes."""
    from opdock.runtime.tf_kernels import KernelTable

    return KernelTable(op).has_kernel(op, device_type, types)
