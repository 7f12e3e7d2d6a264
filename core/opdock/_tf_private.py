"""Every use of TensorFlow's private modules in the core. `test_tf_private.py` guards them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager.context import context as eager_context
from tensorflow.python.framework import _pywrap_python_op_gen, op_def_registry
from tensorflow.python.framework.kernels import get_registered_kernels_for_op
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import control_flow_util, handle_data_util

__all__ = ["EagerTensor", "TensorProto", "eager_context", "get_registered_kernels_for_op"]

# Unbound C methods: ten times as fast as `.shape` and `.dtype`, and TypeError for anything else.
eager_shape: Callable[[Any], tuple[int, ...]] = EagerTensor._shape_tuple
eager_dtype: Callable[[Any], int] = EagerTensor._datatype_enum


def op_def(name: str) -> Any:
    """The OpDef, or None."""
    return op_def_registry.get(name)


def all_op_defs() -> list[Any]:
    serialized = pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList())
    return list(op_def_pb2.OpList.FromString(serialized).op)


def generate_wrapper(definition: Any) -> Callable[..., Any]:
    """A Python wrapper for an OpDef, made as `tf.load_op_library` makes them."""
    op_list = op_def_pb2.OpList(op=[definition]).SerializeToString()
    source = _pywrap_python_op_gen.GetPythonWrappers(op_list).decode()
    exported: dict[str, Callable[..., Any]] = {}

    def export_here(name: str, *_: object, **__: object) -> Callable[..., Any]:
        return lambda fn: exported.setdefault(name, fn)

    # The wrapper must not export itself over TensorFlow's own symbols.
    source = source.replace("from tensorflow.python.util.tf_export import tf_export", "")
    exec(source, {"__name__": "opdock.generated", "tf_export": export_here})
    return exported.popitem()[1]


def handle_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """The shape and dtype of the variable behind a handle, where TensorFlow has kept them."""
    data = handle_data_util.get_handle_data(handle)
    if data is None or not data.is_set or not data.shape_and_type:
        return None
    first = data.shape_and_type[0]
    return tf.TensorSpec(tf.TensorShape(first.shape), first.dtype)


def inside_xla() -> bool:
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def enclosing_device() -> str:
    """What the `tf.device` scopes around the caller add up to."""
    if tf.executing_eagerly():
        return str(eager_context().device_name)
    node = SimpleNamespace(device="", type="", name="", node_def=tf.compat.v1.NodeDef())
    node._set_device_from_string = lambda device: setattr(node, "device", device)
    tf.compat.v1.get_default_graph()._apply_device_functions(node)
    if node.device or not tf.compat.v1.executing_eagerly_outside_functions():
        return str(node.device)
    return str(eager_context().device_name)


@contextmanager
def capturing_call_node(name: str, attrs: dict[str, Any]) -> Iterator[list[tf.Operation]]:
    """Name and mark the node that calling a function adds, which TensorFlow has no way to do."""
    graph = tf.compat.v1.get_default_graph()
    create_op, created = graph.create_op, []

    def create_call(op_type: str, *args: Any, **options: Any) -> tf.Operation:
        if not op_type.endswith("PartitionedCall"):
            return create_op(op_type, *args, **options)
        options.update(name=name, attrs={**options["attrs"], **attrs})
        created.append(create_op(op_type, *args, **options))
        return created[-1]

    graph.create_op = create_call
    try:
        yield created
    finally:
        del graph.create_op
