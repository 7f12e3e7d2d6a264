"""How to call TensorFlow's own ops by the names in their OpDefs."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from opdock.declaration.naming import free_name
from opdock.runtime import _tf_private

_ENCODERS: dict[str, Callable[[Any], Any]] = {
    "shape": tf.TensorShape,
    "list(shape)": lambda shapes: [tf.TensorShape(shape) for shape in shapes],
    "tensor": _tf_private.TensorProto.FromString,
    "list(tensor)": lambda protos: [_tf_private.TensorProto.FromString(p) for p in protos],
}


def wrapper(op: str) -> Callable[..., Any]:
    """A function that takes the OpDef's names, and attributes as builders hold them."""
    definition = _tf_private.op_def(op)
    inferred = {
        name
        for arg in definition.input_arg
        for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)
    }
    attrs = [attr for attr in definition.attr if attr.name not in inferred]
    names = [item.name for item in (*definition.input_arg, *attrs)]

    function: Any = getattr(tf.raw_ops, op, None)
    keywords = _keywords(function, names) if function else {}
    if not keywords:  # Some of tf.raw_ops rename their arguments, and some ops are not there.
        function = _tf_private.generate_wrapper(definition)
        keywords = _keywords(function, names)
    renamed = {ours: theirs for ours, theirs in keywords.items() if ours != theirs}
    encoders = {free_name(a.name): _ENCODERS[a.type] for a in attrs if a.type in _ENCODERS}

    def adapted(**arguments: Any) -> Any:
        encoded = {k: encoders[k](v) if k in encoders else v for k, v in arguments.items()}
        return function(**{renamed.get(k, k): value for k, value in encoded.items()})

    return adapted if renamed or encoders else function


def _keywords(function: Callable[..., Any], names: list[str]) -> dict[str, str]:
    """The function's keyword for each of the OpDef's names. Empty if it lacks one."""
    taken = inspect.signature(function).parameters
    theirs = [f"{name}_" if f"{name}_" in taken else name for name in names]
    if not all(name in taken for name in theirs):
        return {}
    return {"name": "name", **dict(zip(map(free_name, names), theirs, strict=True))}
