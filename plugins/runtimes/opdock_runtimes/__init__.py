"""Kernels that run an op on XLA, TFLite and ONNX Runtime, and what another runtime needs."""

from opdock_runtimes.runtime import Converted, OpGraph, Runtime

__all__ = ["Converted", "OpGraph", "Runtime"]
