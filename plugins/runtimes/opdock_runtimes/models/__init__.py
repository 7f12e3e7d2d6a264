"""How each runtime takes a whole model, and reads its own files. Importing it loads no runtime."""

LARGE_MODEL_BYTES = 2**27
"""Above this size, a conversion takes care to hold few copies of the weights."""
