"""Kernels with one deliberate fault each. The kit must fail them all."""
