"""The declarations of the 40 ops. Importing them does not import TensorFlow."""
