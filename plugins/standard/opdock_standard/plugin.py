"""The hooks of the `standard` plugin."""
