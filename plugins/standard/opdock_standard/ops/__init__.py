"""The specs, in one module for each family of ops. No reference calls TensorFlow."""
