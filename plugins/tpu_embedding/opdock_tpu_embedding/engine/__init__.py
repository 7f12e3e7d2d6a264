"""The TPU embedding engine, emulated on the host. It runs eagerly, also under a graph."""
