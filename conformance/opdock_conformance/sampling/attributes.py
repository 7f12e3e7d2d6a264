"""The values that the kit gives to an op's attributes."""

import typing
from typing import Annotated, Any, Literal

from opdock import Attr, Schema, TypeAttr
from opdock_conformance.sampling.cases import as_kernels_get_it


def attr_values(attr: Attr[Any]) -> list[Any]:
    """The values that an attribute declares, its default first."""
    annotation = attr.annotation
    while typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    choices = typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()
    default = () if attr.required else (attr.default,)
    booleans = (False, True) if annotation is bool else ()
    values = [*default, *attr.samples, *choices, *booleans]
    return list(dict.fromkeys(map(as_kernels_get_it, values)))


def varied_attrs(schema: Schema, with_types: bool = True) -> dict[str, list[Any]]:
    """The values of each attribute that varies between cases.

    T is left out, since each task has its own, and so is a list's length, which is a size.
    """
    counts = {arg.count.name for arg in schema.input_args.values() if arg.count}
    varied = {
        name: attr_values(attr)
        for name, attr in schema.attributes.items()
        if name not in {"T", *counts} and (with_types or not isinstance(attr, TypeAttr))
    }
    return {name: values for name, values in varied.items() if values}
