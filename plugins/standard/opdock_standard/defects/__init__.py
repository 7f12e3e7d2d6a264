"""What TensorFlow's CPU kernels get wrong, in modules that each have a `defects`."""
