"""Softmax and its losses."""

import numpy as np

from opdock import Array
from opdock.testing import ANY, WIDE, Draw, Sample, Ulps
from opdock_standard.accumulation import error_growth
from opdock_standard.family import Family
from opdock_standard.indexing import expect_shape

family = Family("Normalisation and losses")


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
    return np.asarray(error_growth(logits.shape[-1], T) + shifts / 4)


def _probability_terms(logits: Array, T: str) -> Array:
    return np.asarray(softmax(logits) * _log_terms(logits, T))


family.add(
    "Softmax",
    softmax,
    logit_rows,
    Ulps(4, low_precision=3, scale=_probability_terms, within=(0.0, 1.0)),
)
family.add(
    "LogSoftmax",
    log_softmax,
    logit_rows,
    Ulps(4, low_precision=3, scale=_log_terms, within=(-np.inf, 0.0)),
)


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
