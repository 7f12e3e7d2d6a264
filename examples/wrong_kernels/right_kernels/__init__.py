"""Correct kernels, written unlike the built-in ones. The kit must pass them all."""
