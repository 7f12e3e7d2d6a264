"""Connectionist temporal classification (CTC)."""

from typing import Any

import numpy as np

from opdock import Array
from opdock.testing import FINITE, Accumulates, Draw, Normwise, Sample
from opdock_standard.arithmetic import masked
from opdock_standard.family import DIFFERENTIATED, Family
from opdock_standard.indexing import expect_shape, limit_size

family = Family("Speech")

MAX_FRAMES = 130
"""The reference of the loss takes its frames one by one."""
MAX_DIFFERENTIATED_FRAMES = 17
"""A slope's error grows with the loss. The output `gradient`, whose bound does, has any length."""


def _frames(draw: Draw, most: int, fewest_classes: int) -> Sample:
    time, batch, classes = draw.size(1, most), draw.size(1), draw.size(fewest_classes)
    lengths = draw.indices("sequence_length", [batch], time + 1)
    return {
        "inputs": draw.array("inputs", [time, batch, classes], FINITE),
        "sequence_length": lengths if draw.boolean(0.7) else np.full(batch, time),
    }


def decodings(draw: Draw) -> Sample:
    """Sequences from empty to full, with any class as the blank."""
    sample = _frames(draw, 4097, fewest_classes=1)
    classes = sample["inputs"].shape[-1]
    return {**sample, "blank_index": draw.choice([-1, draw.integer(-classes, classes - 1)])}


def _sum_of_best(inputs: Array, sequence_length: Array) -> Array:
    is_read = np.arange(len(inputs))[:, None] < sequence_length
    return np.asarray(inputs.max(axis=2).sum(axis=0, where=is_read)[:, None])


@family.spec(
    "CTCGreedyDecoder", samples=decodings, compare={"log_probability": Accumulates()}, effort=0.5
)
def greedy_decoder(
    inputs: Array, sequence_length: Array, *, merge_repeated: bool, blank_index: int
) -> tuple[Array, ...]:
    best = inputs.argmax(axis=2).T
    is_read = np.arange(len(inputs)) < sequence_length[:, None]
    is_kept = is_read & (best != blank_index % inputs.shape[2])
    if merge_repeated:
        is_kept[:, 1:] &= best[:, 1:] != best[:, :-1]
    counts = is_kept.sum(axis=1)
    indices = np.argwhere(np.arange(len(inputs)) < counts[:, None])
    shape = np.array([len(best), counts.max(initial=0)])
    return indices, best[is_kept], shape, -_sum_of_best(inputs, sequence_length)


def transcripts(draw: Draw) -> Sample:
    """Up to 130 frames, and labels that repeat: none, as many as fit, and too many to align."""
    longest = MAX_DIFFERENTIATED_FRAMES if draw.values in DIFFERENTIATED else MAX_FRAMES
    sample = _frames(draw, longest, fewest_classes=2)
    time, batch, classes = sample["inputs"].shape
    limit_size(draw, [8, time, batch, time])
    ignores = draw.attribute("ignore_longer_outputs_than_inputs", [False, True])
    fewest = 0 if draw.boolean(0.05) else 1
    if not fewest:
        draw.optional("the kernel does not take a sequence with no labels")
    lengths = sample["sequence_length"].clip(0 if ignores else fewest)
    # Half as many labels as frames always have an alignment, even with blanks between them.
    most = draw.choice([(lengths + 1) // 2, (lengths + 1) // 2, lengths + 2 * ignores])
    counts = draw.rng.integers(fewest, most.clip(fewest) + 1)
    indices = np.argwhere(np.arange(time + 2) < counts[:, None])
    return {
        "inputs": sample["inputs"],
        "labels_indices": indices,
        "labels_values": draw.indices("labels_values", [len(indices)], classes - 1),
        "sequence_length": lengths,
        "ignore_longer_outputs_than_inputs": ignores,
    }


def _states(indices: Array, values: Array, batch: int, blank: int) -> tuple[Array, Array]:
    """Each sequence's labels with blanks around them, padded with blanks, and how many it has."""
    counts = np.bincount(indices[:, 0], minlength=batch)
    states = np.full([batch, 2 * counts.max(initial=0) + 1], blank)
    states[:, 1::2][np.arange(counts.max(initial=0)) < counts[:, None]] = values
    return states, counts


def _shifted(logs: Array, by: int) -> Array:
    """Moved along the states, with the logarithm of 0 in the gap."""
    padded = np.full([len(logs), logs.shape[1] + 4], -np.inf)
    padded[:, 2:-2] = logs
    return padded[:, 2 - by :][:, : logs.shape[1]]


def _path_sums(emitted: Array, states: Array, counts: Array, lengths: Array, merges: bool) -> Array:
    """For each frame and state, the logarithm of the probability of all paths through it."""
    places = np.arange(states.shape[1])
    is_label = places % 2 == 1
    stay = np.where(is_label & (not merges), -np.inf, 0)
    skip = np.where(is_label & ((states != _shifted(states, 2)) | (not merges)), 0, -np.inf)
    ends = np.where(np.isin(2 * counts[:, None] - places, (0, 1)), 0, -np.inf)
    sums, before = np.empty_like(emitted), np.where(places == 0, 0, np.full(states.shape, -np.inf))
    for t, frame in enumerate(emitted):
        ways = [before + stay, _shifted(before, 1), _shifted(before, 2) + skip]
        sums[t] = before = np.logaddexp.reduce(ways) + frame
    after = np.full(states.shape, -np.inf)
    for t in reversed(range(len(emitted))):
        ways = [after + stay, _shifted(after, -1), _shifted(after + skip, -2)]
        rest = np.where((lengths == t + 1)[:, None], ends, np.logaddexp.reduce(ways))
        sums[t], after = sums[t] + rest, rest + emitted[t]
    return sums


def least_likely_path(inputs: Array, sequence_length: Array, **_: object) -> Array:
    """A bound of the logarithms that are added, each to the precision of its dtype."""
    is_read = np.arange(len(inputs))[:, None] < sequence_length
    frames = np.ptp(inputs, axis=2) + np.log(inputs.shape[2])
    return np.asarray(frames.sum(axis=0, where=is_read))


@family.spec(
    "CTCLoss",
    samples=transcripts,
    compare={
        "loss": Normwise(4, scale=least_likely_path),
        "gradient": Normwise(4, scale=lambda **call: least_likely_path(**call)[:, None]),
    },
    without_gradient=["gradient"],
    unspecified="The loss and the gradient of labels that have no alignment, and are not ignored.",
    effort=0.5,
)
def ctc_loss(
    inputs: Array,
    labels_indices: Array,
    labels_values: Array,
    sequence_length: Array,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> tuple[Array, Array]:
    time, batch, classes = inputs.shape
    expect_shape("sequence_length", sequence_length, [batch])
    # The op's requirement is on the labels as they are given, before any are collapsed.
    is_longer = np.bincount(labels_indices[:, 0], minlength=batch) > sequence_length
    if preprocess_collapse_repeated:
        is_new = (labels_values != np.roll(labels_values, 1)) | (labels_indices[:, 1] == 0)
        labels_indices, labels_values = labels_indices[is_new], labels_values[is_new]
    states, counts = _states(labels_indices, labels_values, batch, blank=classes - 1)
    logs = inputs - inputs.max(axis=2, keepdims=True)
    logs -= np.log(np.exp(logs).sum(axis=2, keepdims=True))
    of_states: Any = np.s_[:, np.arange(batch)[:, None], states]
    sums = _path_sums(logs[of_states], states, counts, sequence_length, ctc_merge_repeated)

    lengths = np.where(is_longer & ignore_longer_outputs_than_inputs, 0, sequence_length)
    loss = np.where(lengths > 0, -np.logaddexp.reduce(sums[0], axis=1), 0)
    gradient = np.exp(logs)
    np.subtract.at(gradient, of_states, np.exp(sums + loss[:, None]))
    gradient[np.arange(time)[:, None] >= lengths] = 0
    is_open = np.isinf(loss)
    loss, gradient = np.where(is_open, 0, loss), np.nan_to_num(gradient)
    return masked(loss, is_open), masked(gradient, is_open[:, None])
