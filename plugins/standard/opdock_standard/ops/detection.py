"""The selection of boxes: padded, with soft suppression, and for many classes at once."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from opdock import Array
from opdock.testing import EXACT, Draw, Sample, Ulps, epsilon
from opdock_standard.family import Family
from opdock_standard.indexing import expect_shape
from opdock_standard.ops.images import non_max_suppression, scored_boxes

family = Family("Detection and images", effort=0.5)

PADDING = "The values that pad the outputs."
MAX_PADDED = 2000
MAX_SOFT_SELECTIONS = 40
DECAY_ULPS = 16
"""A decayed score is the product of a few exponentials, each of a rounded overlap."""


def boxes_without_threshold(draw: Draw) -> Sample:
    """Up to 1,025 boxes with distinct scores of either sign, some flipped, empty or equal."""
    return {name: value for name, value in scored_boxes(draw).items() if name in draw.inputs}


@family.spec("NonMaxSuppressionV2", samples=boxes_without_threshold, compare=EXACT)
def suppression_v2(**inputs: Array) -> Array:
    return non_max_suppression(**inputs, score_threshold=np.array(-np.inf))


def padded_boxes(draw: Draw) -> Sample:
    """Up to 1,025 boxes with distinct scores, some flipped, empty or equal, padded or not."""
    sample, pads = scored_boxes(draw), draw.attribute("pad_to_max_output_size", [False, True])
    if pads:
        sample["max_output_size"] = min(sample["max_output_size"], MAX_PADDED)
    return {**sample, "pad_to_max_output_size": pads}


def _padded(values: Array, size: Array, pads: bool) -> Array:
    padding = np.ma.masked_all(size - len(values) if pads else 0, values.dtype)
    return np.ma.masked_array(np.ma.concatenate([values, padding]))


@family.spec("NonMaxSuppressionV4", samples=padded_boxes, compare=EXACT, unspecified=PADDING)
def suppression_v4(*, pad_to_max_output_size: bool, **inputs: Array) -> tuple[Array, Array]:
    chosen = non_max_suppression(**inputs)
    return _padded(chosen, inputs["max_output_size"], pad_to_max_output_size), np.array(len(chosen))


def _softly_selected(
    boxes: Array, scores: Array, threshold: Any, sigma: Any
) -> Iterator[tuple[int, float, float]]:
    """Each best box with its score, and the next best score, after the decay by those before it."""
    expect_shape("boxes", boxes, (*scores.shape, 4))
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas, scores = (high - low).prod(axis=1), scores.copy()
    while scores.max(initial=-np.inf) > threshold:
        best = int(scores.argmax())
        score, scores[best] = scores[best], -np.inf
        yield best, score, max(scores.max(), threshold)
        shared = (np.minimum(high[best], high) - np.maximum(low[best], low)).clip(0).prod(axis=1)
        overlaps = shared / np.where(shared > 0, areas[best] + areas - shared, 1)
        scores *= np.exp(-(overlaps**2) / (2 * sigma))


def softened_boxes(draw: Draw) -> Sample:
    """As for V4, or with positive scores that decay, up to the first choice that rounding makes."""
    sample, sigma = padded_boxes(draw), draw.choice([0.0, 0.5, 0.25, 2.0])
    if sigma:
        scores = sample["scores"] = sample["scores"] - sample["scores"].min(initial=0) + 0.25
        threshold, most = sample["score_threshold"], sample["max_output_size"]
        choices = list(
            islice(_softly_selected(sample["boxes"], scores, -1, sigma), MAX_SOFT_SELECTIONS)
        )
        for count, (_, best, second) in enumerate(choices, start=1):
            margin = min(best - second, abs(best - threshold))
            if margin < 2 * DECAY_ULPS * epsilon(draw.dtype) * best or count == MAX_SOFT_SELECTIONS:
                most = min(most, count - 1)
        sample["max_output_size"] = most
    return {**sample, "soft_nms_sigma": sigma}


@family.spec(
    "NonMaxSuppressionV5",
    samples=softened_boxes,
    compare={"selected_scores": Ulps(DECAY_ULPS, low_precision=DECAY_ULPS)},
    unspecified=PADDING,
)
def suppression_v5(
    soft_nms_sigma: Array, *, pad_to_max_output_size: bool, **inputs: Array
) -> tuple[Array, ...]:
    boxes, scores, size = inputs["boxes"], inputs["scores"], inputs["max_output_size"]
    if soft_nms_sigma > 0:  # Then `tf.image` says that the threshold of overlaps is ignored.
        found = _softly_selected(boxes, scores, inputs["score_threshold"], soft_nms_sigma)
        indices, kept, _ = np.reshape(list(islice(found, size.item())), (-1, 3)).T
        chosen = indices.astype(int)
    else:
        chosen = non_max_suppression(**inputs)
        kept = scores[chosen]
    padded = (_padded(each, size, pad_to_max_output_size) for each in (chosen, kept))
    return *padded, np.array(len(chosen))


def classified_boxes(draw: Draw) -> Sample:
    """Batches of boxes for each class or for all, with distinct scores and exact thresholds."""
    batch, count, classes = draw.size(0, 33), draw.size(0, 1025), draw.size(1, 91)
    per_class, total = draw.choice([20, 3, 1, 100]), draw.choice([30, 4, 1, 200])
    if batch * classes * min(count, per_class) > 1500:
        draw.reject("too many boxes are selected")
    shape = draw.reserve([batch, count, draw.choice([1, classes]), 2])
    corners = draw.rng.integers(-2, 6 + count // 16, shape)
    ranks = draw.rng.random([batch, count * classes]).argsort(axis=1) - count * classes // 4
    return {
        "boxes": np.concatenate([corners, corners + draw.rng.integers(-2, 7, shape)], axis=3) / 8,
        "scores": ranks.reshape(batch, count, classes) / 4,
        "max_output_size_per_class": per_class,
        "max_total_size": total,
        "iou_threshold": draw.choice([0.5, 0.25, 0.125, 0.0, 1.0]),
        "score_threshold": draw.choice([-np.inf, 0.0, 0.25]),
    }


@family.spec("CombinedNonMaxSuppression", samples=classified_boxes, compare=EXACT)
def combined_suppression(
    boxes: Array,
    scores: Array,
    max_output_size_per_class: Array,
    max_total_size: Array,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
    **thresholds: Array,
) -> tuple[Array, ...]:
    (batch, _, classes), per_class = scores.shape, max_output_size_per_class
    size = min(max_total_size, per_class * classes) if pad_per_class else max_total_size
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    rows, counts = np.zeros([batch, size.item(), 6]), np.zeros(batch, int)
    for image, (corners, own) in enumerate(zip(boxes, scores, strict=True)):
        found = [
            (own[at, kind], kind, *corners[at, kind])
            for kind in range(classes)
            for at in non_max_suppression(corners[:, kind], own[:, kind], per_class, **thresholds)
        ]
        counts[image] = min(len(found), size)
        rows[image, : counts[image]] = np.reshape(sorted(found, reverse=True)[:size], (-1, 6))
    return (
        rows[..., 2:].clip(0, 1) if clip_boxes else rows[..., 2:],
        rows[..., 0],
        rows[..., 1],
        counts,
    )
