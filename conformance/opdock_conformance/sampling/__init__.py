"""Valid and mistaken inputs, made from an op's declaration or by its sample generator."""
