"""Builders for the ops that no plugin declares, made from TensorFlow's OpDefs."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Protocol

import tensorflow as tf
from pydantic import BeforeValidator, Field, create_model

from opdock.declaration.attrs import Attr, TypeAttr
from opdock.declaration.dtypes import dtype_name
from opdock.declaration.naming import BUILDER_NAMES, free_name
from opdock.declaration.op import Call, Op
from opdock.declaration.tensors import Count, DType, Tensors
from opdock.runtime import _tf_private
from opdock.runtime.convert import static_shape

_classes: dict[str, type[Op]] = {}


class _HasOps(Protocol):
    """A registry. It imports this module, so this one does not import it."""

    def op(self, name: str) -> type[Op]: ...


def op_names() -> list[str]:
    """Every op that TensorFlow knows, less the internal ones that start with an underscore."""
    return sorted(op.name for op in _tf_private.all_op_defs() if not op.name.startswith("_"))


def builder_class(name: str) -> type[Op] | None:
    """The builder class made from an OpDef, or None if TensorFlow does not know the op."""
    # Misses are not remembered: `tf.load_op_library` may add the op later.
    if name not in _classes and name[:1].isupper() and (definition := _tf_private.op_def(name)):
        _classes.setdefault(name, _declare(definition))
    return _classes.get(name)


def builder_for_node(node: Any, registry: _HasOps) -> Op:
    """A builder with a NodeDef's attributes. Those stripped from the node keep their defaults."""
    op = registry.op(node.op)
    schema = op.schema
    return op(
        **{
            name: attr_value(node.attr[name])
            for name in node.attr
            if name in schema.attributes and name not in schema.inferred
        }
    )


def arg_types(arg: Any, node: Any) -> list[int]:
    """The dtype of each tensor that a NodeDef has for an argument of its OpDef."""
    if arg.type_list_attr:
        return list(node.attr[arg.type_list_attr].list.type)
    count: int = node.attr[arg.number_attr].i if arg.number_attr else 1
    return [arg.type or node.attr[arg.type_attr].type] * count


def attr_value(proto: Any) -> Any:
    """An AttrValue as builders hold it, but with every string as bytes."""
    kind = proto.WhichOneof("value")
    if kind not in ("list", None):  # A file may hold an empty list as no value at all.
        return _python_value(kind, getattr(proto, kind))
    return tuple(
        _python_value(field.name, item)
        for field, items in proto.list.ListFields()
        for item in items
    )


def _python_value(kind: str, value: Any) -> Any:
    if kind == "type":
        return tf.as_dtype(value).name
    if kind == "shape":
        return _as_shape(value)
    if kind == "tensor":
        return _as_tensor(value)
    return value


def _as_shape(value: Any) -> tuple[int | None, ...] | None:
    try:
        shape = tf.TensorShape(value)
    except TypeError as error:
        raise ValueError("Input should be a shape") from error
    return static_shape(shape)


def _as_tensor(value: Any) -> bytes:
    """A serialized TensorProto, which can be compared and hashed."""
    if isinstance(value, bytes):
        return value
    try:
        return bytes(tf.make_tensor_proto(value).SerializeToString(deterministic=True))
    except TypeError as error:
        raise ValueError("Input should be a tensor's value") from error


def _declare(definition: Any) -> type[Op]:
    attrs = {attr.name: attr for attr in definition.attr}
    outputs = _model(f"{definition.name}Outputs", definition.output_arg, attrs)
    namespace: dict[str, Any] = {
        "__module__": "opdock.ops",
        "__doc__": f"TensorFlow's {definition.name}, as its OpDef declares it.",
        "call": Call(_model(f"{definition.name}Inputs", definition.input_arg, attrs), outputs),
    }
    for name, attr in attrs.items():
        namespace[free_name(name, BUILDER_NAMES)] = _attr(attr)
    return type(definition.name, (Op,), namespace)


def _model(name: str, args: Any, attrs: Mapping[str, Any]) -> type[Tensors]:
    fields: dict[str, Any] = {}
    for arg in args:
        dtype = arg.type_attr or arg.type_list_attr or tf.as_dtype(arg.type).name
        markers: list[object] = [DType(dtype)]
        if count := arg.number_attr or arg.type_list_attr:
            markers.append(Count(count, attrs[count].minimum))
        fields[free_name(arg.name)] = Annotated[Any, *markers]
    with warnings.catch_warnings():
        # Tensors called `copy` or `json` shadow methods that opdock never calls.
        warnings.filterwarnings("ignore", "Field name .* shadows an attribute")
        return create_model(name, __base__=Tensors, **fields)


def _attr(definition: Any) -> Attr[Any]:
    has_default = definition.HasField("default_value")
    default = attr_value(definition.default_value) if has_default else ...
    allowed = attr_value(definition.allowed_values) if definition.HasField("allowed_values") else ()
    if definition.type == "type":
        attr: Attr[Any] = TypeAttr(*allowed, default=default)
    else:
        attr = Attr(default)
        attr.annotation = _annotation(definition, allowed)
    attr.name = definition.name
    if has_default and definition.type in ("string", "list(string)"):
        attr.default = _text(default)
    return attr


def _text(value: Any) -> Any:
    return tuple(map(_text, value)) if isinstance(value, tuple) else value.decode()


def _annotation(definition: Any, allowed: tuple[Any, ...]) -> Any:
    """The Python type by which pydantic validates an OpDef's attribute."""
    kind = definition.type.removeprefix("list(").removesuffix(")")
    element: Any = {
        "string": str | bytes,
        "int": int,
        "float": float,
        "bool": bool,
        "type": Annotated[str, BeforeValidator(dtype_name)],
        "shape": Annotated[Any, BeforeValidator(_as_shape)],
        "tensor": Annotated[bytes, BeforeValidator(_as_tensor)],
        "func": Any,
    }[kind]
    if kind == "string" and allowed:
        element = Literal.__getitem__(_text(allowed))
    minimum = definition.minimum if definition.has_minimum else None
    if kind == definition.type:
        return Annotated[element, Field(ge=minimum)]
    return Annotated[tuple[element, ...], Field(min_length=minimum)]
