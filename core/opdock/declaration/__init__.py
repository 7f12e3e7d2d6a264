"""How an op is declared: its attributes, tensors, shapes, builder and validation."""
