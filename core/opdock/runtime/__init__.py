"""The parts of the core that need TensorFlow. Nothing imports them until an op is called."""
