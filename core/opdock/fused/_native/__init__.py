"""All that needs numba or llvmlite. It is imported when a kernel is first loaded or compiled."""
