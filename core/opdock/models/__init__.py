"""Saved models: what keeps one from running, and how to rewrite it. It starts at `api`."""
