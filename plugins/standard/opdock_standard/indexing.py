"""Indices and slices, which the ops on tensors and those on variables share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock import Array
from opdock.testing import Draw, Sample

MAX_RESULT_ELEMENTS = 2**20
MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def zeros(shape: Any, like: Array) -> Array:
    """An array of the zero of `like`'s dtype, which for strings is the empty one."""
    return np.full(shape, b"" if like.dtype == object else 0, like.dtype)


def expect_shape(name: str, array: Array, shape: Sequence[int]) -> None:
    """Raise `ValueError` for another shape, where numpy would broadcast and TensorFlow does not."""
    if array.shape != tuple(shape):
        raise ValueError(f"{name} has the shape {array.shape}, expected {tuple(shape)}")


def limit_size(draw: Draw, *shapes: Sequence[int], most: int = MAX_RESULT_ELEMENTS) -> None:
    """Reject a sample that asks for a huge result, which the kit cannot tell from its inputs."""
    if max(map(math.prod, shapes)) > most:
        draw.reject(f"a result has more than {most} elements")


# Strided slices.


def strided_index(begin: Array, end: Array, strides: Array, **masks: Any) -> tuple[Any, ...]:
    """The numpy index that the inputs and masks of a strided slice stand for."""
    index: list[Any] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        is_set = {name: masks[name] >> at & 1 for name in MASKS}
        if is_set["ellipsis_mask"]:
            index.append(Ellipsis)
        elif is_set["new_axis_mask"]:
            index.append(np.newaxis)
        elif is_set["shrink_axis_mask"]:
            index.append(int(start))
        else:
            first = None if is_set["begin_mask"] else int(start)
            last = None if is_set["end_mask"] else int(stop)
            index.append(slice(first, last, int(step)))
    # With an ellipsis numpy gives an array even for a single element.
    return tuple(index) if Ellipsis in index else (*index, Ellipsis)


def draw_strided_slice(draw: Draw) -> tuple[list[int], tuple[int, ...], Sample]:
    """An input's shape, the shape of a slice of it, and the inputs and masks that select that."""
    shape = draw.shape()
    limit_size(draw, shape)
    index: list[Any] = []
    for length in shape:
        whole_slice, position = (
            draw.slice(length, "begin"),
            draw.integer(-length, max(length - 1, 0)),
        )
        index.append(position if draw.boolean(0.2) and length else whole_slice)
    if draw.boolean(0.3):
        start = draw.integer(0, len(index))
        index[start : draw.integer(start, len(index))] = [Ellipsis]
    elif draw.boolean(0.3):
        del index[draw.integer(0, len(index)) :]
    for _ in range(draw.choice([0, 0, 1, 2])):
        index.insert(draw.integer(0, len(index)), np.newaxis)

    arguments: Sample = {"begin": [], "end": [], "strides": [], **dict.fromkeys(MASKS, 0)}
    for at, entry in enumerate(index):
        # A bound that a mask overrides gets a value that would show if it were used.
        start, stop, step, masks = 1, 1, 1, []
        if isinstance(entry, slice):
            masks += ["begin_mask"] if entry.start is None else []
            masks += ["end_mask"] if entry.stop is None else []
            start, stop = (1 if bound is None else bound for bound in (entry.start, entry.stop))
            step = entry.step
        elif isinstance(entry, int):
            start, stop, masks = entry, entry + 1, ["shrink_axis_mask"]
        else:
            masks = ["ellipsis_mask" if entry is Ellipsis else "new_axis_mask"]
        for name, value in (("begin", start), ("end", stop), ("strides", step)):
            arguments[name].append(value)
        for name in masks:
            arguments[name] |= 1 << at
    return shape, np.broadcast_to(0, shape)[tuple(index)].shape, arguments


# Indices whose last axis holds the coordinates of a slice.


def draw_coordinates(
    draw: Draw, name: str, outer: Sequence[int], bounds: Sequence[int], unique: bool = False
) -> Array:
    """Coordinates within `bounds`, with the shape (*outer, len(bounds))."""
    dtype = draw.dtype_of(name)
    if not bounds:
        return np.zeros((*outer, 0), dtype)
    if max(bounds) > np.iinfo(dtype).max:
        draw.reject(f"{name} cannot index an axis of length {max(bounds)}")
    limit_size(draw, bounds)
    flat = draw.indices(name, outer, math.prod(bounds), unique)
    coordinates = np.unravel_index(flat.ravel(), [max(bound, 1) for bound in bounds])
    return np.stack(coordinates, axis=-1).reshape(*outer, len(bounds)).astype(dtype)


def draw_bad_indices_policy(draw: Draw, indices: Array, bounds: Sequence[int]) -> Sample:
    """The attribute, if the op has it. With `IGNORE`, a few of `indices` are put out of range."""
    if "bad_indices_policy" not in draw.schema.attributes:
        return {}
    policy = draw.choice(["", "", "DEFAULT", "ERROR", "IGNORE"])
    if draw.at_limits(0):
        policy = "IGNORE"
    if policy == "IGNORE":
        is_open = draw.rng.random(indices.shape) < 0.5  # Most coordinates must stay valid.
        indices[is_open] = draw.with_strays(indices, bounds)[is_open]
    if policy == "ERROR":
        draw.optional("the kernel does not take the policy ERROR")  # No GPU kernel does.
    return {"bad_indices_policy": policy}


def slice_numbers(indices: Array, shape: Sequence[int]) -> tuple[Array, Array]:
    """Each row of coordinates as one index into the flattened leading axes, and if it is valid."""
    if indices.ndim == 0 or indices.shape[-1] > len(shape):
        raise ValueError(f"indices of the shape {indices.shape} cannot index the shape {shape}")
    bounds = shape[: indices.shape[-1]]
    steps = np.array([math.prod(bounds[axis + 1 :]) for axis in range(len(bounds))], np.int64)
    is_valid = ((indices >= 0) & (indices < np.array(bounds, np.int64))).all(axis=-1)
    return np.asarray(indices.astype(np.int64) @ steps), np.asarray(is_valid)


def gather_nd(params: Array, indices: Array) -> Array:
    """The slices at these coordinates. One that is out of range is zero."""
    numbers, is_valid = slice_numbers(indices, params.shape)
    depth = indices.shape[-1]
    slices = params.reshape(math.prod(params.shape[:depth]), *params.shape[depth:])
    gathered = zeros(numbers.shape + params.shape[depth:], params)
    gathered[is_valid] = slices[numbers[is_valid]]
    return gathered


def scatter_nd(combine: np.ufunc | None, tensor: Array, indices: Array, updates: Array) -> Array:
    """A copy of `tensor` with the updates combined into it in order, or with None assigned to it.

    Updates whose coordinates are out of range are dropped.
    """
    numbers, is_valid = slice_numbers(indices, tensor.shape)
    inner = tensor.shape[indices.shape[-1] :]
    expect_shape("updates", updates, numbers.shape + inner)
    elements = numbers[is_valid][:, None] * math.prod(inner) + np.arange(math.prod(inner))
    result = tensor.flatten()
    if combine is None:
        result[elements.ravel()] = updates[is_valid].ravel()
    else:
        combine.at(result, elements.ravel(), updates[is_valid].ravel())
    return result.reshape(tensor.shape)
