"""Resizing and cropping images, and the gradient ops of those."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opdock import Array
from opdock.testing import (
    ANY,
    FINITE,
    IDENTICAL,
    WIDE,
    Accumulates,
    Comparison,
    Draw,
    Sample,
    epsilon,
    masking_overflow,
)
from opdock_standard.arithmetic import masked
from opdock_standard.family import OVERFLOW, Family
from opdock_standard.indexing import expect_shape, limit_size

family = Family("Images")

MAX_INEXACT_LENGTH = 40
"""Kernels compute coordinates in float32. So a longer axis is only doubled, which is exact."""
COORDINATE_ERROR = 2 * MAX_INEXACT_LENGTH * 2.0**-23
ON_A_BORDER = "Pixels whose coordinate is so near the border of two that its rounding decides."


@dataclass(frozen=True)
class Interpolates(Comparison):
    """Allows for rounded coordinates, which move weight between the pixels of the input `name`."""

    name: str

    def allowed_error(self, expected: Any) -> Array:
        arguments = expected.arguments
        pixels = arguments.inputs[self.name]
        peak = np.abs(pixels.astype(float)).max(initial=0)
        flat = replace(
            arguments, inputs={**arguments.inputs, self.name: np.full(pixels.shape, peak)}
        )
        total = np.abs(np.ma.filled(expected.evaluate(flat), 0))
        return np.asarray(COORDINATE_ERROR * np.fmax(total, peak) + epsilon(expected.dtype) * total)

    def __str__(self) -> str:
        return "Within what rounding the coordinates to float32 changes."


# Resizing, one axis after the other.


def resizings(draw: Draw) -> Sample:
    """Images that shrink or grow by any ratio, with aligned corners, half pixels or neither."""
    aligns, has_half_pixels = draw.choice([(False, False), (True, False), (False, True)])
    batch, lengths, channels = draw.size(), [draw.size(1), draw.size(1)], draw.size(1)
    size = [draw.choice([1, 2, 3, 4, 5, 7, 9, 12, 33]) for _ in lengths]
    for axis, length in enumerate(lengths):
        if length > MAX_INEXACT_LENGTH or draw.boolean(0.2):
            size[axis] = 2 * length - aligns
    limit_size(draw, [batch, *size, channels])
    sample: Sample = {"align_corners": aligns, "half_pixel_centers": has_half_pixels}
    # A weight of 0 on an infinity has no agreed result.
    mixes, shape = "Nearest" not in draw.schema.name, [batch, *lengths, channels]
    if "images" in draw.inputs:
        images = draw.array("images", shape, FINITE if mixes else WIDE)
        return {"images": images, "size": size, **sample}
    sample["grads"] = draw.array("grads", [batch, *size, channels], FINITE if mixes else ANY)
    if mixes:
        return {"original_image": draw.array("original_image", shape, FINITE), **sample}
    return {"size": lengths, **sample}


def pixel_ratio(length: int, size: int, align_corners: bool) -> tuple[int, int]:
    """The distance between two output pixels in input pixels, as a fraction."""
    return (length - 1, size - 1) if align_corners and size > 1 else (length, size)


def _neighbours(coordinates: Array, length: int) -> list[tuple[Array, Array]]:
    """The pixels on both sides of each coordinate, each with its weight."""
    clipped = np.clip(coordinates, 0, length - 1)
    below = np.floor(clipped).astype(int)
    return [(below, 1 - (clipped - below)), (np.minimum(below + 1, length - 1), clipped - below)]


def _bilinear_sources(
    length: int, size: int, *, align_corners: bool, half_pixel_centers: bool
) -> list[tuple[Array, Array]]:
    numerator, denominator = pixel_ratio(length, size, align_corners)
    shift = 0.5 * half_pixel_centers
    return _neighbours((np.arange(size) + shift) * numerator / denominator - shift, length)


def _nearest_sources(
    length: int, size: int, *, align_corners: bool, half_pixel_centers: bool
) -> tuple[Array, Array]:
    """Each output pixel's source, and whether rounding may give the pixel before it instead."""
    numerator, denominator = pixel_ratio(length, size, align_corners)
    doubled = (2 * np.arange(size) + half_pixel_centers) * numerator + align_corners * denominator
    sources, remainders = np.divmod(doubled, 2 * denominator)
    is_exact = float(np.float32(numerator / denominator)) == numerator / denominator
    return np.minimum(sources, length - 1), (remainders == 0) & (sources > 0) & (not is_exact)


def _added_at(targets: Array, values: Array, length: int) -> Array:
    """The sum of the slices of `values` for each target."""
    total = np.zeros((length, *values.shape[1:]), values.dtype)
    np.add.at(total, targets, values)
    return total


def spatial_sizes(images: Array) -> tuple[int, int]:
    _, height, width, _ = images.shape
    return height, width


@family.spec("ResizeBilinear", samples=resizings, compare=Interpolates("images"))
def resize_bilinear(images: Array, size: Array, **attrs: Any) -> Array:
    for axis, length, new in zip((1, 2), spatial_sizes(images), size.tolist(), strict=True):
        lines, sources = images.swapaxes(axis, 3), _bilinear_sources(length, new, **attrs)
        mixed = sum(lines[..., at] * weight for at, weight in sources)
        images = np.asarray(mixed).swapaxes(axis, 3)
    return images


@family.spec("ResizeBilinearGrad", samples=resizings, compare=Interpolates("grads"))
def resize_bilinear_grad(grads: Array, original_image: Array, **attrs: Any) -> Array:
    for axis, length in zip((1, 2), spatial_sizes(original_image), strict=True):
        lines = grads.swapaxes(0, axis)
        parts = (
            _added_at(at, lines * weight[:, None, None, None], length)
            for at, weight in _bilinear_sources(length, len(lines), **attrs)
        )
        grads = np.asarray(sum(parts)).swapaxes(0, axis)
    return grads


@family.spec("ResizeNearestNeighbor", samples=resizings, compare=IDENTICAL, unspecified=ON_A_BORDER)
def resize_nearest(images: Array, size: Array, **attrs: Any) -> Array:
    (rows, open_rows), (columns, open_columns) = (
        _nearest_sources(length, new, **attrs)
        for length, new in zip(spatial_sizes(images), size.tolist(), strict=True)
    )
    resized = images[:, rows][:, :, columns]
    is_open = (open_rows[:, None] | open_columns)[..., None]
    return masked(resized, is_open)


def resize_nearest_grad(grads: Array, size: Array, **attrs: Any) -> Array:
    is_open = np.zeros((*size, 1), bool)
    for axis, length, old in zip((1, 2), size.tolist(), spatial_sizes(grads), strict=True):
        sources, is_doubtful = _nearest_sources(length, old, **attrs)
        grads = _added_at(sources, grads.swapaxes(0, axis), length).swapaxes(0, axis)
        is_open.swapaxes(0, axis - 1)[sources[is_doubtful] - [[0], [1]]] = True
    return masked(grads, is_open)


family.add(
    "ResizeNearestNeighborGrad",
    masking_overflow(resize_nearest_grad, "size"),
    resizings,
    Accumulates(),
    unspecified=f"{ON_A_BORDER} {OVERFLOW}",
)


# Cropping.


def crops(draw: Draw) -> Sample:
    """Boxes that are flipped, reach past the image or end on its edge, with either method."""
    lengths = [draw.size(1, MAX_INEXACT_LENGTH) for _ in range(2)]
    batch, channels, count = draw.size(1), draw.size(1), draw.size()
    crop_size = [draw.choice([2, 1, 3, 4, 7, 14]) for _ in lengths]
    limit_size(draw, [batch, *lengths, channels], [count, *crop_size, channels], most=2**19)
    boxes = draw.rng.uniform(-0.15, 1.15, (count, 4))
    if draw.values != "ordinary":  # At the edge the result jumps, so there is no gradient.
        boxes = boxes.clip(0, 1) if draw.boolean() else boxes
    sample: Sample = {"boxes": boxes, "box_ind": draw.indices("box_ind", [count], batch)}
    shape = [batch, *lengths, channels]
    if "grads" in draw.inputs:
        grads = draw.array("grads", [count, *crop_size, channels], FINITE)
        return {"grads": grads, "image_size": shape, **sample}
    sample["extrapolation_value"] = draw.choice([0.0, -7.5])
    return {"image": draw.array("image", shape, FINITE), "crop_size": crop_size, **sample}


class _CropAxis(NamedTuple):
    """For each box and each of its pixels along one axis."""

    sources: list[tuple[Array, Array]]
    """Pixels of the image with their weights, which are 0 outside of it."""
    is_inside: Array
    is_open: Array
    """Rounding decides between two pixels, or between inside and outside."""


def _crop_axis(first: Array, last: Array, size: int, length: int, method: str) -> _CropAxis:
    shares = np.linspace(0, 1, size) if size > 1 else np.array([0.5])
    relative = first[:, None] * (1 - shares) + last[:, None] * shares
    coordinates = relative * (length - 1)
    beyond = np.maximum(-coordinates, coordinates - (length - 1))
    is_inside = beyond <= 1e-12
    is_open = (np.abs(beyond) > 1e-12) & (np.abs(beyond) < 2 * COORDINATE_ERROR)
    if method == "nearest":
        is_open |= np.abs(coordinates % 1 - 0.5) < 2 * COORDINATE_ERROR
        coordinates = np.floor(coordinates + 0.5)
    sources = [(at, weight * is_inside) for at, weight in _neighbours(coordinates, length)]
    return _CropAxis(sources, is_inside, is_open)


def crop_axes(boxes: Array, sizes: Any, lengths: Any, method: str) -> tuple[_CropAxis, _CropAxis]:
    top, left, bottom, right = boxes.T
    (height, width), (rows, columns) = lengths, sizes
    vertical = _crop_axis(top, bottom, rows, height, method)
    return vertical, _crop_axis(left, right, columns, width, method)


def corners(box_ind: Array, rows: _CropAxis, columns: _CropAxis) -> list[tuple[Any, Array]]:
    """For each of the four pixels around a point, its index into the images and its weight."""
    expect_shape("box_ind", box_ind, rows.is_inside.shape[:1])
    return [
        (
            (box_ind[:, None, None], y[:, :, None], x[:, None]),
            (v[:, :, None] * h[:, None])[..., None],
        )
        for y, v in rows.sources
        for x, h in columns.sources
    ]


@family.spec("CropAndResize", samples=crops, compare=Interpolates("image"), unspecified=ON_A_BORDER)
def crop_and_resize(
    image: Array,
    boxes: Array,
    box_ind: Array,
    crop_size: Array,
    *,
    method: str,
    extrapolation_value: float,
) -> Array:
    rows, columns = crop_axes(boxes, crop_size, spatial_sizes(image), method)
    values = sum(image[index] * weight for index, weight in corners(box_ind, rows, columns))
    is_inside = (rows.is_inside[:, :, None] & columns.is_inside[:, None])[..., None]
    is_open = (rows.is_open[:, :, None] | columns.is_open[:, None])[..., None]
    return masked(np.where(is_inside, values, extrapolation_value), is_open)


@family.spec(
    "CropAndResizeGradImage", samples=crops, compare=Interpolates("grads"), unspecified=ON_A_BORDER
)
def crop_and_resize_grad_image(
    grads: Array, boxes: Array, box_ind: Array, image_size: Array, *, method: str
) -> Array:
    rows, columns = crop_axes(boxes, spatial_sizes(grads), image_size[1:-1], method)
    total = np.zeros(image_size)
    for index, weight in corners(box_ind, rows, columns):
        np.add.at(total, index, grads * weight)
    result = np.ma.masked_array(total)
    result[box_ind[rows.is_open.any(axis=1) | columns.is_open.any(axis=1)]] = np.ma.masked
    return result
