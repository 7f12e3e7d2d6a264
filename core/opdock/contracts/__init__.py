"""What plugins hand to opdock: kernels, test specifications, model formats, and the hooks."""
