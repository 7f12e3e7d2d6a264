"""A recurrent scan with a hand-written backward pass, for kernels to build on.

Unlike `opdock` itself, importing this package loads TensorFlow.
"""

from opdock.authoring.precision import in_float32, tanh
from opdock.recurrent._cell import Cell, Tensors
from opdock.recurrent._scan import scan, scan_backward
from opdock.recurrent._tensors import Gradients, Scanned

__all__ = ["Cell", "Gradients", "Scanned", "Tensors", "in_float32", "scan", "scan_backward", "tanh"]
