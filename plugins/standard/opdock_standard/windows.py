"""Sliding windows and data formats, which convolutions and poolings share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opdock import Array
from opdock.testing import Draw, Sample, Window

T = TypeVar("T")

MAX_WINDOW_ELEMENTS = 64
_CHANNELS_LAST = {2: "NHWC", 3: "NDHWC"}
_CHANNELS_FIRST = {2: "NCHW", 3: "NCDHW"}


def is_channels_first(data_format: str) -> bool:
    return data_format.startswith("NC")


def to_channels_last(array: Array, data_format: str) -> Array:
    return np.moveaxis(array, 1, -1) if is_channels_first(data_format) else array


def from_channels_last(array: Array, data_format: str) -> Array:
    return np.moveaxis(array, -1, 1) if is_channels_first(data_format) else array


def in_format(data_format: str, batch: T, spatial: Sequence[T], channels: T) -> list[T]:
    """One value for each axis, such as a shape or the strides, in the order of the format."""
    if is_channels_first(data_format):
        return [batch, channels, *spatial]
    return [batch, *spatial, channels]


def spatial_part(values: Any, data_format: str) -> list[Any]:
    """Of one value for each axis, those of the spatial axes."""
    listed: list[Any] = np.asarray(values).tolist()
    return listed[2:] if is_channels_first(data_format) else listed[1:-1]


@dataclass(frozen=True)
class Windows:
    """Where the windows lie on a channels-last input of the shape `input_shape`."""

    input_shape: tuple[int, ...]
    positions: Array
    """For each output position and window element, an index into the flattened spatial axes.

    Padding has the index just past their end.
    """

    @classmethod
    def of(
        cls,
        shape: Any,
        sizes: Sequence[int],
        *,
        strides: Any,
        padding: str,
        data_format: str = "NHWC",
        dilations: Sequence[int] | None = None,
        explicit_paddings: Sequence[int] = (),
        **_: Any,
    ) -> "Windows":
        """The windows of the spatial `sizes` on an input of this shape, by an op's attributes."""
        if np.shape(shape) != (len(data_format),):
            raise ValueError(f"the shape {shape} does not fit the format {data_format}")
        lengths, rank = spatial_part(shape, data_format), len(sizes)
        explicit = np.reshape(explicit_paddings or [0, 0] * len(shape), (-1, 2))
        per_axis = (strides, dilations or [1] * len(shape), explicit)
        axes = zip(lengths, sizes, *(spatial_part(v, data_format) for v in per_axis), strict=True)

        flat, is_inside = np.zeros((), int), np.ones((), bool)
        for axis, (length, size, stride, dilation, (before, after)) in enumerate(axes):
            reach = (size - 1) * dilation + 1
            if padding == "SAME":
                count = math.ceil(length / stride)
                before = max((count - 1) * stride + reach - length, 0) // 2
            else:
                count = max((before + length + after - reach) // stride + 1, 0)
            along = np.arange(count)[:, None] * stride + np.arange(size) * dilation - before
            along = np.expand_dims(along, [a for a in range(2 * rank) if a % rank != axis])
            flat = flat * length + along
            is_inside = is_inside & (along >= 0) & (along < length)

        positions = np.where(is_inside, flat, math.prod(lengths))
        channels = shape[1] if is_channels_first(data_format) else shape[-1]
        return cls(
            (int(shape[0]), *lengths, int(channels)),
            positions.reshape(*positions.shape[:rank], math.prod(sizes)),
        )

    @property
    def is_inside(self) -> Array:
        """Which elements of `positions` are not padding."""
        return self.positions < math.prod(self.input_shape[1:-1])

    def output_shape(self, channels: int) -> tuple[int, ...]:
        return (self.input_shape[0], *self.positions.shape[:-1], channels)

    def patches(self, input: Array, padding_value: Any = 0) -> Array:
        """Each window's elements, with the axes (batch, *output positions, window, channels)."""
        batch, *lengths, channels = self.input_shape
        rows = input.reshape(batch, math.prod(lengths), channels)
        padding = np.full((batch, 1, channels), padding_value, input.dtype)
        return np.concatenate([rows, padding], axis=1).take(self.positions, axis=1)

    def add_back(self, patches: Array) -> Array:
        """The transpose of `patches`: each element is added to the input position it came from."""
        size = math.prod(self.input_shape)
        targets = self.patches(np.arange(size), padding_value=size)
        total = np.zeros(size + 1, patches.dtype)
        np.add.at(total, targets.ravel(), np.broadcast_to(patches, targets.shape).ravel())
        return total[:-1].reshape(self.input_shape)


def draw_format(draw: Draw, rank: int = 2, is_optional: bool = True) -> str:
    """A data format for `rank` spatial axes. Many of the CPU's kernels refuse channels first."""
    if draw.dtype == "qint8":  # As TensorFlow's GPU kernels do.
        draw.optional("the kernel takes qint8 only in the format NCHW_VECT_C")
    if not draw.boolean(0.2 if is_optional else 0.5):
        return _CHANNELS_LAST[rank]
    if is_optional:
        draw.optional(f"the kernel does not take the format {_CHANNELS_FIRST[rank]}")
    return _CHANNELS_FIRST[rank]


def draw_windows(
    draw: Draw, rank: int, dilates: bool = False, has_one_stride: bool = False
) -> tuple[list[Window], Sample]:
    """A window for each spatial axis, and those attributes of the op that describe them."""
    attributes = draw.schema.attributes
    has_explicit = "explicit_paddings" in attributes
    padding = draw.choice(["VALID", "SAME", "EXPLICIT"] if has_explicit else ["VALID", "SAME"])
    data_format = draw_format(draw, rank) if "data_format" in attributes else "NHWC"
    windows = [draw.window(padding, dilates) for _ in range(rank)]
    if has_one_stride:
        windows = [_with_stride(window, windows[0].stride, padding) for window in windows]
    if math.prod(window.size for window in windows) > MAX_WINDOW_ELEMENTS:
        draw.reject(f"the window has more than {MAX_WINDOW_ELEMENTS} elements")
    if padding == "VALID" and windows[0].size > 1 and draw.boolean(0.1):
        # The window is just too large for the input, which leaves the output empty.
        reach = (windows[0].size - 1) * windows[0].dilation + 1
        windows[0] = windows[0]._replace(input=reach - 1, output=0)
        draw.optional("the kernel does not take a window that is larger than its input")

    attrs: Sample = {
        "padding": padding,
        "strides": in_format(data_format, 1, [window.stride for window in windows], 1),
    }
    if "data_format" in attributes:
        attrs["data_format"] = data_format
    if padding == "EXPLICIT":
        pairs = in_format(data_format, (0, 0), [window.padding for window in windows], (0, 0))
        attrs["explicit_paddings"] = [amount for pair in pairs for amount in pair]
    return windows, attrs


def _with_stride(window: Window, stride: int, padding: str) -> Window:
    starts = window.input
    if padding != "SAME":
        starts += sum(window.padding) - (window.size - 1) * window.dilation
    return window._replace(stride=stride, output=math.ceil(starts / stride))
