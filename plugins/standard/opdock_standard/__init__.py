"""References and samples for TensorFlow's everyday ops."""
