"""Local response normalisation and its gradient op."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opdock import Array
from opdock.testing import FINITE, Draw, Sample, Ulps
from opdock_standard.family import Family
from opdock_standard.indexing import expect_shape

family = Family("Normalisation and losses")


def local_responses(draw: Draw) -> Sample:
    """Images, radii from 0 to past the channels, and the exponents that kernels treat apart."""
    shape = draw.shape(4, 4)
    attrs: Sample = {
        "depth_radius": draw.choice([1, 2, 5, 7, 0, 20]),
        "bias": draw.choice([1.0, 2.0, 0.25]),
        "alpha": draw.choice([1.0, 0.3, 1e-4]),
        "beta": draw.choice([0.5, 1.0, 0.75]),
    }
    if not 1 <= attrs["depth_radius"] <= 7:  # The limits of cuDNN.
        draw.optional("the kernel takes only a radius from 1 to 7")
    if draw.schema.name == "LRN":
        return {"input": draw.array("input", shape), **attrs}
    image = draw.array("input_image", shape, FINITE)
    return {
        "input_grads": draw.array("input_grads", shape, FINITE),
        "input_image": image,
        "output_image": lrn(image.astype(float), **attrs),
        **attrs,
    }


def sum_of_neighbours(images: Array, radius: int) -> Array:
    if images.ndim != 4:
        raise ValueError(f"the images have the shape {images.shape}, expected 4 axes")
    # One more at the end, so that even an empty axis holds a window.
    padded = np.pad(images, [(0, 0), (0, 0), (0, 0), (radius, radius + 1)])
    return np.asarray(sliding_window_view(padded, 2 * radius + 1, axis=-1)[..., :-1, :].sum(-1))


@family.spec("LRN", samples=local_responses, compare=Ulps(16, low_precision=4))
def lrn(input: Array, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Array:
    return np.asarray(input / (bias + alpha * sum_of_neighbours(input**2, depth_radius)) ** beta)


def _lrn_grad_terms(
    input_grads: Array, input_image: Array, output_image: Array, **attrs: Any
) -> tuple[Array, Array, Array]:
    """What reaches a channel directly, its factor on what comes through the norms, and that."""
    expect_shape("input_grads", input_grads, input_image.shape)
    expect_shape("output_image", output_image, input_image.shape)
    alpha, beta = attrs["alpha"], attrs["beta"]
    norms = attrs["bias"] + alpha * sum_of_neighbours(input_image**2, attrs["depth_radius"])
    through_norms = input_grads * output_image / norms
    return input_grads / norms**beta, -2 * alpha * beta * input_image, through_norms


def _lrn_grad_size(**arguments: Any) -> Array:
    direct, factor, through_norms = map(np.abs, _lrn_grad_terms(**arguments))
    return np.asarray(direct + factor * sum_of_neighbours(through_norms, arguments["depth_radius"]))


@family.spec(
    "LRNGrad", samples=local_responses, compare=Ulps(16, low_precision=4, scale=_lrn_grad_size)
)
def lrn_grad(**arguments: Any) -> Array:
    direct, factor, through_norms = _lrn_grad_terms(**arguments)
    return np.asarray(direct + factor * sum_of_neighbours(through_norms, arguments["depth_radius"]))
