"""Gives each variable of a rebuilt model its array from a Keras 2 file.

A file lists arrays by top-level layer, the trainable ones first. That order depends on what was
frozen, which the architecture does not always record. So an array is found by its shape and its
name. The order decides only between arrays that their names do not tell apart.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from opdock import Finding, ModelError
from opdock_cudnn.h5.reading import Saved, Weight, cudnn_weights
from opdock_cudnn.interop import to_keras
from opdock_cudnn.layers import packed
from opdock_cudnn.layout import Layout

_DIRECTIONS = ("forward", "backward")


class Part(NamedTuple):
    """A layer of the rebuilt model that is not itself a model."""

    names: tuple[str, ...]
    """The saved names of the models around it, and its own."""
    layer: Any


class _Slot(NamedTuple):
    variable: Any
    owner: str
    """The saved name of its layer."""
    position: int
    """Among the variables of that layer."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for the copies of a layer that several nested models shared."""
        return self.owner, self.position, self.shape


def load(
    parts: Sequence[Part],
    file: Saved,
    *,
    unused: Sequence[str],
    is_same_file: bool,
    keep_cudnn: bool,
) -> list[Finding]:
    """Assigns every variable, and returns warnings. The layers named `unused` were left out."""
    slots: dict[str, list[_Slot]] = defaultdict(list)
    for part in parts:
        for position, variable in enumerate(part.layer.weights):
            slots[part.names[0]].append(_Slot(variable, part.names[-1], position))
    groups = {name: group for name, group in file.weights.items() if group and name not in unused}
    warnings = []
    if groups.keys() != slots.keys():
        if is_same_file or len(groups) != len(slots):
            raise ModelError(
                f"{file.path} has weights for the layers {sorted(groups)}, expected {sorted(slots)}"
            )
        message = f"the layers in {file.path.name} have other names, so they are matched by order"
        warnings.append(Finding("matched_by_order", message))
        groups = dict(zip(slots, groups.values(), strict=True))

    pairs = []
    for name, group in groups.items():
        ordered = sorted(slots[name], key=lambda slot: not slot.variable.trainable)
        converted = group if keep_cudnn else _without_cudnn(group)
        pairs += _matched(f"{file.path}: {name}", ordered, converted, is_same_file=is_same_file)
    for variable, array in pairs:
        variable.assign(array)
    for part in parts:
        if hasattr(part.layer, "finalize_state"):  # Normalization caches its weights.
            part.layer.finalize_state()
    return warnings


def _matched(
    where: str, slots: Sequence[_Slot], weights: Sequence[Weight], *, is_same_file: bool
) -> list[tuple[Any, Any]]:
    # Another run may have numbered the layers otherwise, so that dense_1 there is dense here.
    all_words = {word for weight in weights for word in _words(weight.name)}
    trust_names = is_same_file or all(_words(slot.owner) <= all_words for slot in slots)

    # The file has one array for the copies of a layer that several nested models shared.
    keys: list[object] = [id(slot) for slot in slots]
    if len(weights) < len(slots):
        keys = [slot.identity for slot in slots]
    distinct: dict[object, _Slot] = {}
    for key, slot in zip(keys, slots, strict=True):
        distinct.setdefault(key, slot)

    given = [weight.array.shape for weight in weights]
    wanted = [slot.shape for slot in distinct.values()]
    if sorted(given) != sorted(wanted):
        raise ModelError(f"{where} has weights of {given}, expected {wanted}")
    arrays = {}
    for shape in set(given):
        rows = [key for key, slot in distinct.items() if slot.shape == shape]
        columns = [weight for weight in weights if weight.array.shape == shape]
        scores = _scores([distinct[key] for key in rows], columns, trust_names)
        for row, column in zip(*linear_sum_assignment(scores, maximize=True), strict=True):
            arrays[rows[row]] = columns[column].array
    return [(slot.variable, arrays[key]) for key, slot in zip(keys, slots, strict=True)]


def _scores(slots: Sequence[_Slot], weights: Sequence[Weight], trust_names: bool) -> Any:
    """For each slot and weight, how many words their names share, and below 1 their order."""
    saved_words = []
    for weight in weights:
        words = _words(weight.name)
        # TensorFlow 1 appended a number to a name that its graph already had.
        saved_words.append(words | {re.sub(r"_\d+$", "", word) for word in words})
    scores = np.zeros((len(slots), len(weights)))
    for row, slot in enumerate(slots):
        words = _words(slot.variable.path) | _words(slot.owner)
        if not trust_names:
            words &= {slot.variable.name, *_DIRECTIONS}
        scores[row] = [len(words & other) for other in saved_words]
    distances = np.subtract.outer(np.arange(len(slots)), np.arange(len(weights))) ** 2
    return scores - distances / (distances.sum() + 1)


def _words(name: str) -> set[str]:
    """The parts of a variable's name, with `forward_lstm` as `forward` and `lstm`."""
    return set(re.sub(r"\b(forward|backward)_", r"\1/", name.partition(":")[0]).split("/"))


def _without_cudnn(weights: Sequence[Weight]) -> list[Weight]:
    """Converts the weights of cuDNN layers to those of LSTM and GRU."""
    converted = list(weights)
    arrays = [weight.array for weight in weights]
    for start, mode in cudnn_weights(arrays):
        kernel, recurrent, bias = arrays[start : start + 3]
        layout = Layout(
            num_layers=1, num_units=len(recurrent), input_size=len(kernel), rnn_mode=mode
        )
        (plain,) = to_keras(layout, packed(mode, kernel, recurrent, bias))
        for position, array in enumerate(plain, start):
            converted[position] = weights[position]._replace(array=array)
    return converted
