"""Batch normalisation and its gradient ops."""

from typing import Any

import numpy as np

from opdock import Array
from opdock.testing import FINITE, POSITIVE, Accumulates, Draw, Normwise, Sample, Ulps
from opdock_standard.accumulation import error_growth
from opdock_standard.family import Family
from opdock_standard.indexing import expect_shape
from opdock_standard.windows import (
    from_channels_last,
    in_format,
    is_channels_first,
    to_channels_last,
)

family = Family("Normalisation and losses")


def _batch_of_images(draw: Draw) -> tuple[Sample, int]:
    """The input x with the attributes that the op and its gradient op share, and the channels."""
    formats = ["NHWC", "NCHW", "NDHWC", "NCDHW"] if "U" in draw.types else ["NHWC", "NCHW"]
    data_format = draw.choice(formats)
    batch, spatial, channels = draw.size(1), [draw.size(1) for _ in data_format[2:]], draw.size(1)
    sample = {
        "x": draw.array("x", in_format(data_format, batch, spatial, channels)),
        "scale": draw.array("scale", [channels], FINITE),
        "data_format": data_format,
        "is_training": draw.boolean(0.6),
        "epsilon": draw.choice([1e-4, 1e-3, 0.5]),
    }
    return sample, channels


def _rows(x: Array, data_format: str) -> Array:
    """A matrix with a column for each channel."""
    if x.ndim != len(data_format):
        raise ValueError(f"the shape {x.shape} does not fit the format {data_format}")
    pixels = to_channels_last(x, data_format)
    return np.asfortranarray(pixels.reshape(-1, pixels.shape[-1]))  # Short rows are slow to sum.


def _like(x: Array, rows: Array, data_format: str) -> Array:
    """The inverse of `_rows`."""
    return from_channels_last(rows.reshape(to_channels_last(x, data_format).shape), data_format)


def batch_norms(draw: Draw) -> Sample:
    """Each format, in training and in inference, with running averages or without them."""
    sample, channels = _batch_of_images(draw)
    factor = sample["exponential_avg_factor"] = draw.choice([1.0, 1.0, 0.5, 0.01])
    known = 0 if sample["is_training"] and factor == 1 and draw.boolean() else channels
    return sample | {
        "offset": draw.array("offset", [channels], FINITE),
        "mean": draw.array("mean", [known], FINITE),
        "variance": draw.array("variance", [known], POSITIVE.finite()),
    }


def batch_norm(
    x: Array, scale: Array, offset: Array, mean: Array, variance: Array, **attrs: Any
) -> tuple[Array, Array | None, Array | None]:
    """The output and, in training, the new running mean and unbiased variance."""
    rows, factor = _rows(x, attrs["data_format"]), attrs["exponential_avg_factor"]
    expect_shape("scale", scale, rows.shape[1:])
    expect_shape("offset", offset, rows.shape[1:])
    new_mean = new_variance = None
    if attrs["is_training"]:
        old_mean, old_variance = (0, 0) if factor == 1 else (mean, variance)
        mean, variance = rows.mean(axis=0), rows.var(axis=0)
        unbiased = variance * len(rows) / max(len(rows) - 1, 1)
        new_mean = (1 - factor) * old_mean + factor * mean
        new_variance = (1 - factor) * old_variance + factor * unbiased
    y = (rows - mean) / np.sqrt(variance + attrs["epsilon"]) * scale + offset
    return _like(x, y, attrs["data_format"]), new_mean, new_variance


def _y_terms(
    x: Array, scale: Array, offset: Array, mean: Array, variance: Array, T: str, **attrs: Any
) -> Array:
    rows = _rows(x, attrs["data_format"])
    if attrs["is_training"]:
        mean, variance = np.abs(rows).mean(axis=0), rows.var(axis=0)
    terms = (np.abs(rows) + np.abs(mean)) / np.sqrt(variance + attrs["epsilon"]) * np.abs(scale)
    terms *= error_growth(len(rows), T) if attrs["is_training"] else 1
    return _like(x, terms + np.abs(offset), attrs["data_format"])


def _variance_terms(x: Array, *, data_format: str) -> Array:
    """The size of the terms of (x - mean)^2, once that is multiplied out."""
    rows = _rows(x, data_format)
    return np.asarray(np.square(rows + rows.mean(axis=0)).mean(axis=0))


for op, reserved in (("FusedBatchNorm", 2), ("FusedBatchNormV3", 3)):
    family.add(
        op,
        lambda reserved=reserved, **arguments: batch_norm(**arguments) + reserved * (None,),
        batch_norms,
        {
            "y": Ulps(16, scale=_y_terms),
            "batch_mean": Accumulates(4),
            "batch_variance": Accumulates(8, scale=_variance_terms),
        },
        without_gradient=("mean", "variance", "batch_mean", "batch_variance"),
        unspecified="The reserve spaces, and in inference the batch mean and variance.",
    )


def batch_norm_gradients(draw: Draw) -> Sample:
    """Each format, in training and in inference.

    In training the reserve spaces are those of the forward kernel on the same device.
    """
    sample, channels = _batch_of_images(draw)
    mean = draw.array("reserve_space_1", [channels], FINITE)
    variance = draw.array("reserve_space_2", [channels], POSITIVE.finite())
    if sample["is_training"]:
        with np.errstate(invalid="ignore"):
            rows = _rows(sample["x"].astype(float), sample["data_format"])
            mean, variance = rows.mean(axis=0), rows.var(axis=0)
    elif is_channels_first(sample["data_format"]):
        draw.optional("the kernel does not take channels first in inference")
    reserved: Sample = {"reserve_space_1": mean, "reserve_space_2": variance, "reserve_space_3": 0}
    if sample["is_training"] and (outputs := _forward_pass(draw, sample)):
        reserved = outputs._asdict()
    sample |= {name: reserved[name] for name in draw.inputs if name.startswith("reserve_space")}
    return sample | {"y_backprop": draw.array("y_backprop", sample["x"].shape, FINITE)}


def _forward_pass(draw: Draw, sample: Sample) -> Any:
    """What it keeps is its own choice: cuDNN inverts the variance, and has a third space."""
    x, scale = sample["x"], sample["scale"]
    inputs = {"x": x, "scale": scale, "offset": scale, "mean": scale[:0], "variance": scale[:0]}
    return draw.run(draw.schema.name.replace("Grad", ""), sample, inputs)


def _statistics(x: Array, **arguments: Any) -> tuple[Array, Array, Array]:
    """The rows of x, each channel's mean, and the inverse of its standard deviation."""
    rows = _rows(x, arguments["data_format"])
    mean, variance = arguments["reserve_space_1"], arguments["reserve_space_2"]
    if arguments["is_training"]:
        mean, variance = rows.mean(axis=0), rows.var(axis=0)
    return rows, mean, 1 / np.sqrt(variance + arguments["epsilon"])


def batch_norm_grad(y_backprop: Array, x: Array, scale: Array, **arguments: Any) -> tuple[Any, ...]:
    expect_shape("y_backprop", y_backprop, x.shape)
    rows, mean, inverse = _statistics(x, **arguments)
    expect_shape("scale", scale, rows.shape[1:])
    upstream, normalised = _rows(y_backprop, arguments["data_format"]), (rows - mean) * inverse
    scale_backprop, offset_backprop = (upstream * normalised).sum(axis=0), upstream.sum(axis=0)
    if arguments["is_training"]:
        upstream = upstream - (offset_backprop + normalised * scale_backprop) / len(rows)
    x_backprop = _like(x, upstream * scale * inverse, arguments["data_format"])
    return x_backprop, scale_backprop, offset_backprop, None, None


def _x_backprop_terms(y_backprop: Array, x: Array, scale: Array, T: str, **arguments: Any) -> Array:
    rows, mean, inverse = _statistics(x, **arguments)
    terms = np.abs(_rows(y_backprop, arguments["data_format"]))
    if arguments["is_training"]:
        sizes = (np.abs(rows) + np.abs(mean)) * inverse
        terms = terms + terms.mean(axis=0) + np.abs(rows - mean) * inverse * (terms * sizes).mean(0)
        terms *= error_growth(len(rows), T)
    return _like(x, terms * np.abs(scale) * inverse, arguments["data_format"])


def _scale_backprop_terms(y_backprop: Array, x: Array, **arguments: Any) -> Array:
    rows, mean, inverse = _statistics(x, **arguments)
    upstream = np.abs(_rows(y_backprop, arguments["data_format"]))
    return np.asarray((upstream * (np.abs(rows) + np.abs(mean)) * inverse).sum(axis=0))


for op in ("FusedBatchNormGrad", "FusedBatchNormGradV3"):
    family.add(
        op,
        batch_norm_grad,
        batch_norm_gradients,
        {
            "x_backprop": Ulps(16, scale=_x_backprop_terms),
            "scale_backprop": Normwise(16, scale=_scale_backprop_terms),
            "offset_backprop": Accumulates(),
        },
        without_gradient=("reserve_space_1", "reserve_space_2", "reserve_space_3"),
        unspecified="The outputs that are reserve spaces.",
    )
