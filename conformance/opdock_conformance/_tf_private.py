"""The kit's only imports of TensorFlow's private modules."""

from tensorflow.python.util import _pywrap_util_port


def is_onednn_enabled() -> bool:
    """Whether oneDNN's kernels replace the plain ones. The default depends on the CPU."""
    return bool(_pywrap_util_port.IsMklEnabled())
