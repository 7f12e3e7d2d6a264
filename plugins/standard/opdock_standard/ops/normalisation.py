"""Softmax and its losses, batch normalisation, and local response normalisation."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opdock import Array
from opdock.testing import (
    ANY,
    FINITE,
    POSITIVE,
    WIDE,
    Accumulates,
    Draw,
    Normwise,
    Sample,
    Ulps,
    epsilon,
)
from opdock_standard.family import Family
from opdock_standard.indexing import expect_shape
from opdock_standard.windows import (
    from_channels_last,
    in_format,
    is_channels_first,
    to_channels_last,
)

family = Family("Normalisation and losses")


def _growth(terms: int, dtype: str) -> float:
    """How the error of a sum grows. One in 16 bits must be accumulated in a wider type."""
    return 1 if epsilon(dtype) > 1e-4 else 1 + math.sqrt(terms) / 8


# Softmax.


def logit_rows(draw: Draw) -> Sample:
    """A tensor of rank 1 to 5, over the dtype's whole range."""
    return {"logits": draw.array("logits", [*draw.shape(max_rank=4), draw.size(1)], WIDE)}


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def softmax(logits: Array) -> Array:
    return np.exp(log_softmax(logits))


def _log_terms(logits: Array, T: str) -> Array:
    """The size of the errors in a log-probability: those of the row's sum, and of its shift."""
    shifts = np.nan_to_num(np.abs(log_softmax(logits)), posinf=0)
    return np.asarray(_growth(logits.shape[-1], T) + shifts / 4)


def _probability_terms(logits: Array, T: str) -> Array:
    return np.asarray(softmax(logits) * _log_terms(logits, T))


family.add("Softmax", softmax, logit_rows, Ulps(4, low_precision=3, scale=_probability_terms))
family.add("LogSoftmax", log_softmax, logit_rows, Ulps(4, low_precision=3, scale=_log_terms))


def labelled_logits(draw: Draw) -> Sample:
    """Rows of logits, each with a class or a distribution. One distribution may serve all rows."""
    batch, classes = draw.size(), draw.size(1)
    features = draw.array("features", [batch, classes], ANY)
    if "Tlabels" in draw.types:
        return {"features": features, "labels": draw.indices("labels", [batch], classes)}
    # In sixteenths, so that each row adds up to exactly 1 in every dtype.
    rows = 1 if draw.boolean(0.15) else batch
    labels = draw.rng.multinomial(16, np.full(classes, 1 / classes), rows) / 16
    return {"features": features, "labels": labels}


def cross_entropy(features: Array, labels: Array) -> tuple[Array, Array]:
    return -(labels * log_softmax(features)).sum(axis=-1), softmax(features) - labels


def sparse_cross_entropy(features: Array, labels: Array) -> tuple[Array, Array]:
    expect_shape("labels", labels, features.shape[:-1])
    is_label = labels[:, None] == np.arange(features.shape[-1])
    return -log_softmax(features)[is_label], softmax(features) - is_label


def _loss_terms(features: Array, T: str) -> Array:
    return np.asarray(_log_terms(features, T).min(axis=-1))


LOSSES = {
    "loss": Ulps(8, low_precision=4, scale=_loss_terms),
    "backprop": Ulps(4, low_precision=3, scale=lambda features, T: _probability_terms(features, T)),
}
family.add("SoftmaxCrossEntropyWithLogits", cross_entropy, labelled_logits, LOSSES)
family.add("SparseSoftmaxCrossEntropyWithLogits", sparse_cross_entropy, labelled_logits, LOSSES)


# Batch normalisation.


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
    return to_channels_last(x, data_format).reshape(-1, to_channels_last(x, data_format).shape[-1])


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
    terms *= _growth(len(rows), T) if attrs["is_training"] else 1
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
    """Each format, in training and in inference. The reserve spaces hold mean and variance."""
    sample, channels = _batch_of_images(draw)
    mean = draw.array("reserve_space_1", [channels], FINITE)
    variance = draw.array("reserve_space_2", [channels], POSITIVE.finite())
    if sample["is_training"]:
        with np.errstate(invalid="ignore"):
            rows = _rows(sample["x"].astype(float), sample["data_format"])
            mean, variance = rows.mean(axis=0), rows.var(axis=0)
    elif is_channels_first(sample["data_format"]):
        draw.optional("the kernel does not take channels first in inference")
    if "reserve_space_3" in draw.inputs:
        sample["reserve_space_3"] = 0.0
    upstream = draw.array("y_backprop", sample["x"].shape, FINITE)
    return sample | {"y_backprop": upstream, "reserve_space_1": mean, "reserve_space_2": variance}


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
        terms *= _growth(len(rows), T)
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


# Local response normalisation.


def local_responses(draw: Draw) -> Sample:
    """Images, radii from 0 to past the channels, and the exponents that kernels treat apart."""
    shape = draw.shape(4, 4)
    attrs: Sample = {
        "depth_radius": draw.choice([1, 0, 2, 5, 20]),
        "bias": draw.choice([1.0, 2.0, 0.25]),
        "alpha": draw.choice([1.0, 0.3, 1e-4]),
        "beta": draw.choice([0.5, 1.0, 0.75]),
    }
    if draw.schema.name == "LRN":
        return {"input": draw.array("input", shape), **attrs}
    image = draw.array("input_image", shape, FINITE)
    return {
        "input_grads": draw.array("input_grads", shape, FINITE),
        "input_image": image,
        "output_image": lrn(image.astype(float), **attrs),
        **attrs,
    }


def _sum_of_neighbours(images: Array, radius: int) -> Array:
    if images.ndim != 4:
        raise ValueError(f"the images have the shape {images.shape}, expected 4 axes")
    # One more at the end, so that even an empty axis holds a window.
    padded = np.pad(images, [(0, 0), (0, 0), (0, 0), (radius, radius + 1)])
    return np.asarray(sliding_window_view(padded, 2 * radius + 1, axis=-1)[..., :-1, :].sum(-1))


@family.spec("LRN", samples=local_responses, compare=Ulps(16, low_precision=4))
def lrn(input: Array, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Array:
    return np.asarray(input / (bias + alpha * _sum_of_neighbours(input**2, depth_radius)) ** beta)


def _lrn_grad_terms(
    input_grads: Array, input_image: Array, output_image: Array, **attrs: Any
) -> tuple[Array, Array, Array]:
    """What reaches a channel directly, its factor on what comes through the norms, and that."""
    expect_shape("input_grads", input_grads, input_image.shape)
    expect_shape("output_image", output_image, input_image.shape)
    alpha, beta = attrs["alpha"], attrs["beta"]
    norms = attrs["bias"] + alpha * _sum_of_neighbours(input_image**2, attrs["depth_radius"])
    through_norms = input_grads * output_image / norms
    return input_grads / norms**beta, -2 * alpha * beta * input_image, through_norms


def _lrn_grad_size(**arguments: Any) -> Array:
    direct, factor, through_norms = map(np.abs, _lrn_grad_terms(**arguments))
    return np.asarray(
        direct + factor * _sum_of_neighbours(through_norms, arguments["depth_radius"])
    )


@family.spec(
    "LRNGrad", samples=local_responses, compare=Ulps(16, low_precision=4, scale=_lrn_grad_size)
)
def lrn_grad(**arguments: Any) -> Array:
    direct, factor, through_norms = _lrn_grad_terms(**arguments)
    return np.asarray(
        direct + factor * _sum_of_neighbours(through_norms, arguments["depth_radius"])
    )
