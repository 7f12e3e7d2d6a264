"""Resampling images with wider filters and under transforms, and their dilation."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import EXACT, FINITE, Comparison, Draw, Sample, Ulps, epsilon
from opdock_standard.arithmetic import masked
from opdock_standard.family import OVERFLOW, Family
from opdock_standard.indexing import expect_shape, limit_size
from opdock_standard.ops.resizing import (
    COORDINATE_ERROR,
    MAX_INEXACT_LENGTH,
    ON_A_BORDER,
    Interpolates,
    corners,
    crop_axes,
    crops,
    pixel_ratio,
    resizings,
    spatial_sizes,
)
from opdock_standard.windows import Windows, draw_windows

family = Family("Detection and images", effort=0.5)

Taps = tuple[Array, Array]
"""For each output pixel of an axis, a row of input pixels and a row of their weights."""


def _filtered(images: Array, taps: Sequence[Taps]) -> Array:
    """Rows and then columns. A tap outside of the image reads the pixel on its edge."""
    from scipy import sparse  # Deferred: this import is slow.

    for axis, (pixels, weights) in zip((1, 2), taps, strict=True):
        lines, (size, count) = np.moveaxis(images, axis, 0), pixels.shape
        length, *others = lines.shape
        rows = weights.ravel(), pixels.ravel().clip(0, length - 1), count * np.arange(size + 1)
        product = sparse.csr_array(rows, (size, length)) @ lines.reshape(length, -1).astype(float)
        images = np.moveaxis(product.reshape(size, *others), 0, axis)
    return images


def _around(centres: Array, reach: float) -> Array:
    """For each coordinate, a row with every pixel within this reach."""
    steps = np.arange(1 - math.ceil(reach), math.ceil(reach) + 1)
    return np.asarray(np.floor(centres).astype(int)[:, None] + steps)


def _normalised_inside(pixels: Array, weights: Array, length: int) -> Taps:
    inside = np.where((pixels >= 0) & (pixels < length), weights, 0)
    totals = inside.sum(axis=1, keepdims=True)
    return pixels, inside / np.where(totals == 0, 1, totals)


def _cubic(b: float, c: float) -> Callable[[Array], Array]:
    """The filter of Mitchell and Netravali with these parameters. Keys's has b = 0 and c = -a."""
    near = [12 - 9 * b - 6 * c, -18 + 12 * b + 6 * c, 0, 6 - 2 * b]
    far = [-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c]
    return lambda x: np.where(x < 1, np.polyval(near, x), np.polyval(far, x)) / 6


def centres_of(length: int, size: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Where the output pixels of an axis lie among those of the input."""
    numerator, denominator = pixel_ratio(length, size, align_corners)
    shift = 0.5 * half_pixel_centers
    return np.asarray((np.arange(size) + shift) * numerator / denominator - shift)


def _bicubic_taps(length: int, size: int, align_corners: bool, half_pixel_centers: bool) -> Taps:
    centres = centres_of(length, size, align_corners, half_pixel_centers)
    pixels = _around(centres, 2)
    distances = np.abs(pixels - centres[:, None])
    if half_pixel_centers:  # The Catmull-Rom filter that `tf.image.resize` names.
        return _normalised_inside(pixels, _cubic(0, 0.5)(distances), length)
    return pixels, _cubic(0, 0.75)(distances)  # As OpenCV and torch.


@family.spec("ResizeBicubic", samples=resizings, compare=Interpolates("images"), effort=0.3)
def resize_bicubic(images: Array, size: Array, **attrs: bool) -> Array:
    axes = zip(spatial_sizes(images), size.tolist(), strict=True)
    return _filtered(images, [_bicubic_taps(length, new, **attrs) for length, new in axes])


def area_resizings(draw: Draw) -> Sample:
    """Images that shrink or grow by any ratio, with aligned corners or without."""
    return {name: value for name, value in resizings(draw).items() if name != "half_pixel_centers"}


def _footprints(length: int, size: int, align_corners: bool) -> Taps:
    numerator, denominator = pixel_ratio(length, size, align_corners)
    width = numerator / denominator or 1.0  # A single pixel is the mean of any footprint.
    starts = np.arange(size)[:, None] * width
    pixels = np.floor(starts).astype(int) + np.arange(math.ceil(width) + 1)
    overlaps = np.minimum(pixels + 1, starts + width) - np.maximum(pixels, starts)
    return pixels, overlaps.clip(0) / width


@family.spec("ResizeArea", samples=area_resizings, compare=Interpolates("images"))
def resize_area(images: Array, size: Array, *, align_corners: bool) -> Array:
    axes = zip(spatial_sizes(images), size.tolist(), strict=True)
    return _filtered(images, [_footprints(length, new, align_corners) for length, new in axes])


# Scaling with any filter.

FILTERS: Mapping[str, tuple[float, Callable[[Array], Array]]] = {
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos1": (1, lambda x: np.sinc(x) ** 2),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
    "gaussian": (1.5, lambda x: np.exp(-2 * x**2)),
    "box": (0.5, np.ones_like),
    "triangle": (1, lambda x: 1 - x),
    "keyscubic": (2, _cubic(0, 0.5)),
    "mitchellcubic": (2, _cubic(1 / 3, 1 / 3)),
}
"""By name, a filter's radius, and its weight at a distance below that."""


def scalings(draw: Draw) -> Sample:
    """Images that shrink, grow and move partly out of the frame, with each filter."""
    batch, lengths, channels = draw.size(), [draw.size(1), draw.size(1)], draw.size(1)
    axes = []
    for length in lengths:
        is_long = length > MAX_INEXACT_LENGTH  # Then its coordinates must be exact in float32.
        scale = draw.choice([1, 0.5, 2] if is_long else [1, 2, 0.5, 1.3, 0.7, 0.3, 3.7])
        shift = draw.choice([0, 0.25, -1.75] if is_long else [0, 0, 0.3, -1.6, 2.25])
        axes.append((math.ceil(length * scale) + draw.choice([0, 0, 2]), scale, shift))
    size, scales, shifts = zip(*axes, strict=True)
    limit_size(draw, [batch, *np.maximum(size, lengths), channels])
    return {
        "images": draw.array("images", [batch, *lengths, channels], FINITE),
        "size": size,
        "scale": scales,
        "translation": shifts,
        "kernel_type": draw.attribute("kernel_type", list(FILTERS)),
    }


def _scaled_taps(
    length: int, size: int, scale: float, shift: float, *, kernel_type: str, antialias: bool
) -> tuple[Taps, Array]:
    """The taps, and the output pixels for which a rounded coordinate may cross a jump."""
    (radius, weight), stretch = FILTERS[kernel_type], max(1 / scale, 1) if antialias else 1
    centres = (np.arange(size) + 0.5 - shift) / scale - 0.5
    pixels = _around(centres, radius * stretch + 1)
    distances = np.abs(pixels - centres[:, None]) / stretch
    beyond = np.maximum(-0.5 - centres, centres - (length - 0.5))
    weights = np.where((distances < radius) & (beyond[:, None] <= 0), weight(distances), 0)
    is_open = np.abs(beyond) < COORDINATE_ERROR
    if kernel_type in ("box", "gaussian"):
        is_open |= (np.abs(distances - radius) < COORDINATE_ERROR).any(axis=1)
    return _normalised_inside(pixels, weights, length), is_open


@family.spec(
    "ScaleAndTranslate",
    samples=scalings,
    compare=Interpolates("images"),
    without_gradient=["scale", "translation"],
    unspecified="Pixels that lie on the image's edge, or where a box or a Gaussian is cut off.",
)
def scale_and_translate(
    images: Array, size: Array, scale: Array, translation: Array, **attrs: Any
) -> Array:
    axes = zip(spatial_sizes(images), size.tolist(), scale, translation, strict=True)
    taps, (open_rows, open_columns) = zip(*(_scaled_taps(*a, **attrs) for a in axes), strict=True)
    return masked(_filtered(images, taps), (open_rows[:, None] | open_columns)[..., None])


# Projective transforms.

FILL_MODES: Mapping[str, Callable[[Array, int], Array]] = {
    "CONSTANT": lambda at, length: np.where((at >= 0) & (at < length), at, length),
    "NEAREST": lambda at, length: at.clip(0, length - 1),
    "REFLECT": lambda at, length: np.minimum(at % (2 * length), (-1 - at) % (2 * length)),
    "WRAP": lambda at, length: at % length,
}
"""Which pixel continues an axis at any place. The one past its end holds the fill value."""


def projections(draw: Draw) -> Sample:
    """Shifts, affine maps and perspectives, for each image or for all, that reach far outside."""
    shape = [draw.size(), draw.size(1), draw.size(1), draw.size(1)]
    size = [draw.choice([length, length, 1, 5, 9]) for length in shape[1:3]]
    limit_size(draw, [4, shape[0], *size, shape[3]])
    # In sixty-fourths of a pixel, so that only the perspective's division rounds.
    shift, slant, depth = draw.choice([(200, 0, 0), (200, 30, 0), (900, 100, 0), (200, 30, 8)])
    spread = np.array([slant, slant, shift, slant, slant, shift, depth, depth])
    changes = draw.rng.integers(-spread, spread + 1, [draw.choice([shape[0], 1]), 8]) / 64
    return {
        "images": draw.array("images", shape, FINITE),
        "transforms": [1, 0, 0, 0, 1, 0, 0, 0]
        + (changes.round() if draw.boolean(0.2) else changes),
        "output_shape": size,
        "fill_value": draw.choice([0, 3]),
        "interpolation": draw.attribute("interpolation", ["BILINEAR", "NEAREST"]),
        "fill_mode": draw.attribute("fill_mode", list(FILL_MODES)),
    }


def source_points(transforms: Array, output_shape: Array) -> Array:
    """The y and the x that each output pixel reads, with the axes (2, image, row, column)."""
    y, x = np.indices(output_shape.tolist())
    a0, a1, a2, b0, b1, b2, c0, c1 = transforms.T[..., None, None]
    return np.asarray(
        np.array([b0 * x + b1 * y + b2, a0 * x + a1 * y + a2]) / (c0 * x + c1 * y + 1)
    )


@dataclass(frozen=True)
class _Projects(Comparison):
    def allowed_error(self, expected: Any) -> float:
        inputs, attrs = expected.arguments.inputs, expected.arguments.attrs
        peak = np.abs(inputs["images"].astype(float)).max(initial=abs(inputs["fill_value"]))
        rounding = epsilon(expected.dtype) if numbers.is_inexact(expected.dtype) else 0
        return float((COORDINATE_ERROR + rounding) * peak * (attrs["interpolation"] == "BILINEAR"))

    def __str__(self) -> str:
        return "Exact, or if bilinear within what rounding the coordinates to float32 changes."


def _is_rounded_otherwise(got: Array, expected: Any) -> Array | bool:
    """An interpolated integer may be rounded either way."""
    allowed = _Projects().allowed_error(expected)
    if not numbers.is_integer(got.dtype) or not allowed:
        return False
    arguments = expected.arguments
    with_floats = {**arguments.inputs, "images": arguments.inputs["images"] * 1.0}
    exact = expected.evaluate(replace(arguments, inputs=with_floats))
    return np.asarray(np.abs(got - np.ma.getdata(exact)) < 1 + allowed)


@family.spec(
    "ImageProjectiveTransformV3",
    samples=projections,
    compare=_Projects(also_right=_is_rounded_otherwise),
    without_gradient=["transforms", "fill_value"],
    effort=0.3,
    unspecified=f"{ON_A_BORDER} Those so far away that rounding moves them.",
)
def projective_transform(
    images: Array,
    transforms: Array,
    output_shape: Array,
    fill_value: Array,
    *,
    interpolation: str,
    fill_mode: str,
) -> Array:
    points = source_points(transforms, output_shape)
    is_open = ~(np.abs(points - points.astype(np.float32)) < COORDINATE_ERROR / 8)
    points[is_open] = 0
    padded = np.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)], constant_values=fill_value)

    def read(at: Array) -> Array:
        y, x = map(FILL_MODES[fill_mode], at.astype(int), spatial_sizes(images))
        return np.asarray(padded[np.arange(len(images))[:, None, None], y, x])

    if interpolation == "NEAREST":
        result = read(np.rint(points))
        is_open |= np.abs(points % 1 - 0.5) < COORDINATE_ERROR
    else:
        around = (np.floor(points) + np.reshape(step, (2, 1, 1, 1)) for step in np.ndindex(2, 2))
        result = np.asarray(
            sum(read(at) * (1 - abs(points - at)).prod(0)[..., None] for at in around)
        )
    return masked(result.astype(images.dtype), is_open.any(axis=0)[..., None])


# The gradient of a crop's box.


def cropped_images(draw: Draw) -> Sample:
    """Boxes that are flipped or reach past the image, and the gradients of their crops."""
    sample = crops(draw)
    return {"image": draw.array("image", sample.pop("image_size"), FINITE), **sample}


def _steepest(grads: Array, image: Array) -> Array:
    peak = np.abs(image.astype(float)).max(initial=0)
    return np.asarray(
        np.abs(grads).sum(axis=(1, 2, 3))[:, None] * peak * np.tile(image.shape[1:3], 2)
    )


@family.spec(
    "CropAndResizeGradBoxes",
    samples=cropped_images,
    compare=Ulps(2 * MAX_INEXACT_LENGTH, scale=_steepest),
    unspecified="A box with a point on a line of pixels, where the slope jumps.",
)
def crop_grad_boxes(grads: Array, image: Array, boxes: Array, box_ind: Array) -> Array:
    expect_shape("grads", grads, (len(boxes), *spatial_sizes(grads), image.shape[-1]))
    axes = crop_axes(boxes, spatial_sizes(grads), spatial_sizes(image), "bilinear")
    result, is_open = np.zeros(boxes.shape), np.zeros(len(boxes), bool)
    for at, (axis, length) in enumerate(zip(axes, spatial_sizes(image), strict=True)):
        (below, _), (above, _) = axis.sources
        steps = axis.is_inside * (length - 1.0)
        sloped = list(axes)
        sloped[at] = axis._replace(sources=[(below, -steps), (above, steps)])
        slopes = sum(image[index] * weight for index, weight in corners(box_ind, *sloped))
        pulls = (grads * slopes).sum(axis=(2 - at, 3))
        shares = np.linspace(0, 1, pulls.shape[1]) if pulls.shape[1] > 1 else np.array([0.5])
        ends = np.column_stack([1 - shares, shares])
        result[:, at::2], points = pulls @ ends, boxes[:, at::2] @ ends.T * (length - 1)
        if length > 1:
            is_open |= (np.abs(points - np.rint(points)) < 2 * COORDINATE_ERROR).any(axis=1)
    return masked(result, is_open[:, None])


# Dilation.


def dilations(draw: Draw) -> Sample:
    """Windows of any size, stride and rate, with either padding."""
    windows, attrs = draw_windows(draw, 2, dilates=True)
    batch, channels = draw.size(), draw.size()
    limit_size(draw, [batch, *(w.output * w.size for w in windows), channels])
    return {
        "input": draw.array("input", [batch, *(w.input for w in windows), channels]),
        "filter": draw.array("filter", [*(w.size for w in windows), channels]),
        "rates": [1, *(w.dilation for w in windows), 1],
        **attrs,
    }


@family.spec(
    "Dilation2D",
    samples=dilations,
    compare=EXACT,
    unspecified=f"Windows that hold a NaN, or nothing but padding. {OVERFLOW}",
)
def dilation(input: Array, filter: Array, *, rates: Sequence[int], **attrs: Any) -> Array:
    windows = Windows.of(input.shape, filter.shape[:2], dilations=rates, **attrs)
    patches, is_inside = windows.patches(input), windows.is_inside[..., None]
    offsets = filter.reshape(math.prod(filter.shape[:2]), input.shape[-1])
    sums = patches + offsets
    if input.dtype.kind == "f":
        is_open, lowest = np.isnan(sums), -np.inf
    else:
        wraps_around = (sums < patches) != (offsets < 0)
        is_open, lowest = wraps_around & (input.dtype.kind == "i"), np.iinfo(input.dtype).min
    result = sums.max(axis=3, where=is_inside, initial=lowest)
    return masked(result, (is_open & is_inside).any(axis=3) | ~is_inside.any(axis=2))
