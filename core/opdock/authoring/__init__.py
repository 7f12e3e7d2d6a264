"""Helpers for people who write kernels."""
