"""`opdock conform --model`: each distinct node of a model is a case."""
