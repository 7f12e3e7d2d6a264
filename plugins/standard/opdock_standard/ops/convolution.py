"""Convolutions, their gradient ops, and biases."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock import Array
from opdock.testing import (
    ANY,
    FINITE,
    IDENTICAL,
    WIDE,
    Accumulates,
    Draw,
    Sample,
    Samples,
    epsilon,
    masking_overflow,
)
from opdock_standard.family import OVERFLOW, Family
from opdock_standard.indexing import expect_shape, limit_size
from opdock_standard.windows import (
    Windows,
    draw_format,
    draw_windows,
    from_channels_last,
    in_format,
    is_channels_first,
    to_channels_last,
)

family = Family("Convolution")


# Biases.


def biased_tensors(draw: Draw) -> Sample:
    """A tensor of rank 2 to 5, with its channels first or last."""
    data_format = draw_format(draw, is_optional=False)
    shape = draw.shape(3 if data_format == "NCHW" else 2, 5)
    if "bias" not in draw.inputs:
        return {"out_backprop": draw.array("out_backprop", shape), "data_format": data_format}
    bias = draw.array("bias", [shape[1 if data_format == "NCHW" else -1]], WIDE)
    return {"value": draw.array("value", shape, WIDE), "bias": bias, "data_format": data_format}


def bias_add(value: Array, bias: Array, *, data_format: str) -> Array:
    rows = to_channels_last(value, data_format)
    expect_shape("bias", bias, rows.shape[-1:])
    return from_channels_last(rows + bias, data_format)


def bias_add_grad(out_backprop: Array, *, data_format: str) -> Array:
    rows = to_channels_last(out_backprop, data_format)
    return np.asarray(rows.sum(tuple(range(rows.ndim - 1)), rows.dtype))


family.add("BiasAdd", masking_overflow(bias_add), biased_tensors, IDENTICAL, unspecified=OVERFLOW)
family.add(
    "BiasAddGrad",
    masking_overflow(bias_add_grad),
    biased_tensors,
    Accumulates(),
    unspecified=OVERFLOW,
)


# Convolutions. Each is a product of two of three matrices for each group of channels: the patches
# of the input, the filter, and the output.


def convolutions(rank: int, is_depthwise: bool = False) -> Samples:
    """For a convolution over `rank` spatial axes, and for its two gradient ops."""

    def samples(draw: Draw) -> Sample:
        """Windows of 1 to 7, even past the input, with every padding, stride, dilation and format.

        Some have groups of channels. NaN and infinities are not drawn for the tensor that would
        meet the padding, since a kernel may multiply by padding or skip it.
        """
        dilates = draw.boolean(0.25)
        if dilates:
            draw.optional("the kernel does not take dilations")
        has_one_stride = is_depthwise and not draw.boolean(0.1)
        windows, attrs = draw_windows(draw, rank, dilates, has_one_stride)
        data_format = attrs["data_format"]
        attrs["dilations"] = in_format(data_format, 1, [w.dilation for w in windows], 1)
        batch, channels, filters = draw.size(), draw.size(1), draw.size(1)
        filter_shape = [*(window.size for window in windows), channels, filters]
        if is_depthwise:
            filters *= channels
            if windows[0].stride != windows[1].stride:
                draw.optional("the kernel needs equal strides")
        elif draw.boolean(0.15):
            draw.optional("the kernel does not take groups of channels")
            groups = draw.choice([2, 3])
            channels, filters = groups * channels, groups * filters
            filter_shape[-1] = filters
        input_shape = in_format(data_format, batch, [w.input for w in windows], channels)
        output_shape = in_format(data_format, batch, [w.output for w in windows], filters)
        patch_elements = batch * channels * math.prod(w.output * w.size for w in windows)
        limit_size(draw, input_shape, filter_shape, output_shape, [patch_elements // 4])

        if "input_sizes" in draw.inputs:
            attrs["input_sizes"] = input_shape
            attrs["out_backprop"] = draw.array("out_backprop", output_shape, ANY)
        else:
            attrs["input"] = draw.array("input", input_shape, ANY)
        if "filter_sizes" in draw.inputs:
            attrs["filter_sizes"] = filter_shape
            attrs["out_backprop"] = draw.array("out_backprop", output_shape, FINITE)
        else:
            attrs["filter"] = draw.array("filter", filter_shape, FINITE)
        return attrs

    return samples


def convolve(input: Array, filter: Array, **attrs: Any) -> Array:
    windows = Windows.of(input.shape, filter.shape[:-2], **attrs)
    groups = _group_count(windows, filter.shape)
    patches = windows.patches(to_channels_last(input, attrs["data_format"]))
    product = _patch_matrices(patches, groups) @ _column_groups(filter, groups)
    output = product.swapaxes(0, 1).reshape(windows.output_shape(filter.shape[-1]))
    return from_channels_last(output, attrs["data_format"])


def backprop_filter(input: Array, filter_sizes: Array, out_backprop: Array, **attrs: Any) -> Array:
    windows = Windows.of(input.shape, filter_sizes[:-2].tolist(), **attrs)
    groups = _group_count(windows, filter_sizes.tolist())
    upstream = to_channels_last(out_backprop, attrs["data_format"])
    expect_shape("out_backprop", upstream, windows.output_shape(filter_sizes[-1]))
    patches = windows.patches(to_channels_last(input, attrs["data_format"]))
    product = _patch_matrices(patches, groups).swapaxes(1, 2) @ _column_groups(upstream, groups)
    return np.asarray(product.swapaxes(0, 1).reshape(filter_sizes))


def backprop_input(filter: Array, out_backprop: Array, input_sizes: Array, **attrs: Any) -> Array:
    windows = Windows.of(input_sizes, filter.shape[:-2], **attrs)
    groups = _group_count(windows, filter.shape)
    upstream = to_channels_last(out_backprop, attrs["data_format"])
    expect_shape("out_backprop", upstream, windows.output_shape(filter.shape[-1]))
    product = _column_groups(upstream, groups) @ _column_groups(filter, groups).swapaxes(1, 2)
    window, depth = windows.positions.shape[-1], filter.shape[-2]
    by_group = product.reshape(groups, *upstream.shape[:-1], window, depth)
    patches = np.moveaxis(by_group, 0, -2).reshape(*upstream.shape[:-1], window, groups * depth)
    return from_channels_last(windows.add_back(patches), attrs["data_format"])


def _group_count(windows: Windows, filter_shape: Any) -> int:
    channels, (depth, filters) = windows.input_shape[-1], filter_shape[-2:]
    if not (depth and channels) or channels % depth or filters % (channels // depth):
        raise ValueError(f"a filter of the shape {filter_shape} does not fit {channels} channels")
    return int(channels // depth)


def _column_groups(array: Array, groups: int) -> Array:
    """A matrix for each group, whose columns are the group's share of the last axis."""
    rows, columns = math.prod(array.shape[:-1]), array.shape[-1] // groups
    return array.reshape(rows, groups, columns).swapaxes(0, 1)


def _patch_matrices(patches: Array, groups: int) -> Array:
    """A matrix for each group, with a row for each output position."""
    *positions, window, channels = patches.shape
    columns = window * channels // groups
    return _column_groups(patches, groups).reshape(groups, math.prod(positions), columns)


# A depthwise convolution has a group for each channel.


def depthwise(input: Array, filter: Array, **attrs: Any) -> Array:
    return convolve(input, filter.reshape(_grouped(filter.shape)), **attrs)


def depthwise_backprop_filter(filter_sizes: Array, **arguments: Any) -> Array:
    grouped = np.array(_grouped(filter_sizes))
    return backprop_filter(filter_sizes=grouped, **arguments).reshape(filter_sizes)


def depthwise_backprop_input(filter: Array, **arguments: Any) -> Array:
    return backprop_input(filter.reshape(_grouped(filter.shape)), **arguments)


def _grouped(filter_shape: Any) -> tuple[int, ...]:
    height, width, channels, multiplier = filter_shape
    return height, width, 1, channels * multiplier


@dataclass(frozen=True)
class ByTransforms(Accumulates):
    """cuDNN may choose Winograd's method or a Fourier transform, which compute a tile at once."""

    def allowed_error(self, expected: Any) -> Array:
        direct = super().allowed_error(expected)
        # The transforms of 16-bit tensors must be computed in float32, as their sums are.
        share = min(1.0, epsilon("float32") / epsilon(expected.dtype))
        return np.asarray(direct + share * direct.max(initial=0, where=np.isfinite(direct)))

    def __str__(self) -> str:
        return "Within the rounding error of its own sum, plus that of the largest sum."


def has_spread(got: Array, expected: Any) -> Array | bool:
    """A NaN or an infinity in an input may spread to any element."""
    if all(np.isfinite(array).all() for array in expected.arguments.inputs.values()):
        return False
    return np.asarray(~np.isfinite(got))


_ON_A_GPU = {"gpu": ByTransforms(also_right=has_spread)}


def _add(op: str, reference: Callable[..., Array], samples: Samples, **options: Any) -> None:
    family.add(op, reference, samples, Accumulates(), compare_on=_ON_A_GPU, **options)


_add("Conv2D", masking_overflow(convolve), convolutions(2), effort=2, unspecified=OVERFLOW)
_add("Conv2DBackpropFilter", backprop_filter, convolutions(2))
_add(
    "Conv2DBackpropInput",
    masking_overflow(backprop_input, "input_sizes"),
    convolutions(2),
    unspecified=OVERFLOW,
)
_add("Conv3D", convolve, convolutions(3))
_add("Conv3DBackpropFilterV2", backprop_filter, convolutions(3))
_add("Conv3DBackpropInputV2", backprop_input, convolutions(3))
_add("DepthwiseConv2dNative", depthwise, convolutions(2, is_depthwise=True))
_add(
    "DepthwiseConv2dNativeBackpropFilter",
    depthwise_backprop_filter,
    convolutions(2, is_depthwise=True),
)
_add(
    "DepthwiseConv2dNativeBackpropInput",
    depthwise_backprop_input,
    convolutions(2, is_depthwise=True),
)


def general_convolutions(draw: Draw) -> Sample:
    """Those of Conv2D and Conv3D, with one to three batch axes."""
    rank = draw.choice([2, 3])
    sample = convolutions(rank)(draw)
    is_first, input = is_channels_first(sample["data_format"]), sample["input"]
    if rank == 3 and sample["padding"] == "EXPLICIT":
        if draw.boolean(0.95):  # TensorFlow's CPU kernel aborts, which costs a worker each time.
            draw.reject("explicit padding in three dimensions is drawn seldom")
        draw.optional("the kernel does not take explicit padding in three dimensions")
    batch = [len(input)]
    for _ in range(draw.choice([0, 0, 1, 2])):
        factor = math.gcd(batch[-1], draw.choice([2, 3]))
        batch[-1:] = factor, batch[-1] // factor
    return sample | {
        "input": input.reshape(*batch, *input.shape[1:]),
        "data_format": "CHANNELS_FIRST" if is_first else "CHANNELS_LAST",
        "batch_dims": len(batch),
        "groups": input.shape[1 if is_first else -1] // sample["filter"].shape[-2],
    }


def conv(input: Array, filter: Array, *, data_format: str, batch_dims: int, **attrs: Any) -> Array:
    spatial = "DHW"[5 - filter.ndim :]
    letters = f"NC{spatial}" if data_format == "CHANNELS_FIRST" else f"N{spatial}C"
    batch, rest = input.shape[:batch_dims], input.shape[batch_dims:]
    output = convolve(input.reshape(math.prod(batch), *rest), filter, data_format=letters, **attrs)
    return output.reshape(batch + output.shape[1:])


_add("Conv", masking_overflow(conv), general_convolutions, unspecified=OVERFLOW)


def image_windows(draw: Draw) -> Sample:
    """Images, and windows of 1 to 7 with every padding, stride and rate."""
    windows, attrs = draw_windows(draw, 2, dilates=draw.boolean())
    shape = [draw.size(), *(window.input for window in windows), draw.size()]
    limit_size(draw, [shape[0], *(window.output * window.size for window in windows), shape[-1]])
    return {
        "images": draw.array("images", shape, WIDE),
        "ksizes": [1, *(window.size for window in windows), 1],
        "rates": [1, *(window.dilation for window in windows), 1],
        **attrs,
    }


@family.spec("ExtractImagePatches", samples=image_windows, compare=IDENTICAL)
def extract_image_patches(images: Array, *, ksizes: Any, rates: Any, **attrs: Any) -> Array:
    windows = Windows.of(images.shape, ksizes[1:3], dilations=rates, **attrs)
    patches = windows.patches(images, b"" if images.dtype == object else 0)
    return patches.reshape(windows.output_shape(math.prod(patches.shape[-2:])))
