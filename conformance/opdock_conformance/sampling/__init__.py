"""Valid and mistaken inputs, made from schemas alone."""
