"""Loads plugins, indexes their ops and kernels, and selects the kernel for a call."""

# Stored pickles name these two as members of `opdock.registry`.
from opdock.registry.registry import Registry, default_registry

__all__ = ["Registry", "default_registry"]
