"""How commands write files and print tables."""
