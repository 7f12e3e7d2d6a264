"""The declarations of the optimizer ops."""
