"""The part of `opdock.extend` that loads TensorFlow."""

from opdock.runtime.tf_kernels import KernelTable

__all__ = ["KernelTable"]
