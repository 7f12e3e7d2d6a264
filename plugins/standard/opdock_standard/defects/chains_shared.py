"""Faults that chains find on several implementations. tf2onnx runs Grappler too."""

import math
from typing import Any

import numpy as np

from opdock import ExpectedFailure, Symptom
from opdock_standard.chains.records import (
    SUMS,
    Piece,
    constant_of,
    example,
    of_a_rewrite,
    of_grappler,
    of_one_op,
    operand_of,
    ramp,
)

QUANTIZERS = (
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars "
    "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4"
)


def _absorbs_a_small_constant(piece: Piece) -> bool:
    """A sum with a constant nearly cancels, and then a far smaller constant is added."""
    sums = [node for node in piece.each(SUMS) if "Const" in node.sources]
    largest = max(np.abs(constant_of(node)).max() for node in sums)
    return any(
        np.abs(constant_of(node)).min() < 1e-2 * largest
        and np.abs(operand_of(node, "Const")).min() < 1e-2 * largest
        for node in sums
        if set(node.sources) & set(SUMS.split())
    )


def _adds_a_constant_to_a_bias(piece: Piece) -> bool:
    sums = [node for node in piece.each("AddV2") if "Const" in node.sources]
    return piece.has("BiasAdd") and any(constant_of(node).ndim > 1 for node in sums)


def _one_step(symptom: Symptom) -> float:
    """The relative error of a result that is at most one quantized step off."""
    given: dict[str, Any] = {**symptom.attrs, **symptom.inputs}
    low, high = (given[end if end in given else f"input_{end}"] for end in ("min", "max"))
    step = (high - low) / (2 ** given["num_bits"] - 2)
    return math.inf if abs(symptom.got - symptom.expected) <= 1.01 * step else 0.0


def _subtracts_like_terms(piece: Piece) -> bool:
    """A constant meets the sum of two tensors, which nearly cancel."""
    constant = constant_of(next(n for n in piece.each(SUMS, after=SUMS) if "Const" in n.sources))
    first, second = next(n for n in piece.each(SUMS) if "Const" not in n.sources).inputs
    cancels = np.abs(np.abs(first) - np.abs(second)) + np.abs(constant).min() < 1e-2 * np.abs(first)
    return piece.has_only(SUMS) and bool(cancels.any())


def _of_a_rewrite(kernel: str, *record: Any, **facts: Any) -> ExpectedFailure:
    if kernel == "native":
        return of_grappler(*record, **facts)
    return of_a_rewrite(kernel, *record, **facts)


DEFECTS = [
    *(
        _of_a_rewrite(
            kernel,
            "Grappler adds a constant to one of two terms before they cancel, and loses digits.",
            example("0.3 - (x - y)", x=[1e6], y=[1e6]),
            _subtracts_like_terms,
            dtype="float32",
        )
        for kernel in ("native", "onnxruntime")
    ),
    *(
        _of_a_rewrite(
            kernel,
            "The constants of two sums are added first, so a small one that guards a pole is lost.",
            example(f"1 / (({difference}) + 1e-10)", x=[0.5, 1]),
            _absorbs_a_small_constant,
            failure="value infinity nan",
            dtype="float32",
        )
        for kernel, difference in (
            *((kernel, "1 - x") for kernel in ("native", "xla", "onnxruntime")),
            ("tflite", "x + -1"),
        )
    ),
    *(
        _of_a_rewrite(
            kernel,
            "Grappler moves a constant of several axes into a BiasAdd, whose bias it does not fit.",
            example(
                "tf.nn.bias_add(tf.nn.conv2d(x, np.ones((1, 1, 1, 2), 'f') * 2, 1, 'SAME'), "
                "[1.0, 2.0]) + np.float32([[[[3]]]])",
                x=ramp(1, 2, 2, 1),
            ),
            _adds_a_constant_to_a_bias,
            message="as many biases|bias must be 1-dim|Dimensions must be equal.*BiasAdd",
        )
        for kernel in ("native", "onnxruntime")
    ),
    *(
        of_one_op(
            kernel,
            QUANTIZERS,
            "Fake quantization is up to one step off: at ties, at the ends of the range, or at 0.",
            example(
                f"tf.quantization.{call}, narrow_range=True)", x=[0] if kernel == "xla" else [-9]
            ),
            max_error=_one_step,
        )
        for kernel, call in (
            ("xla", "fake_quant_with_min_max_args(x, -0.7, 3.1, 4"),
            ("tflite", "fake_quant_with_min_max_args(x, 0, 6"),
            ("onnxruntime", "quantize_and_dequantize_v2(x, -6, 6, range_given=True"),
        )
    ),
]
