"""Finds the layers that several nested models or wrappers of a Keras 2 model shared.

A file repeats such a layer at each place, and does not always mark it. But the copies have one
name, one config and the same weights.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opdock_cudnn.keras2.saved_files import MODEL_CLASSES, Config, Saved, children_of, name_of

Names: TypeAlias = tuple[str, ...]
Ties: TypeAlias = dict[Names, Names]
"""For each place of a shared layer, the first of its places."""

_MARK = "shared_object_id"


class Made(NamedTuple):
    """A Keras 3 layer, with where and how it was saved."""

    names: Names
    saved: Config
    layer: Any


def lookalikes(made: Sequence[Made], file: Saved) -> list[list[Made]]:
    """The groups of layers with weights that the architecture may have shared."""
    groups = collections.defaultdict(list)
    for each in made:
        if each.layer.weights:
            kind, config = each.saved["class_name"], each.saved["config"]
            # Two of these around one layer compute the same, and Keras 3 can only save them as one.
            compared = config["layer"] if kind == "TimeDistributed" else config
            groups[kind, _plain(compared)].append(each)
    always_marked = set(_always_marked(file))
    return [
        group
        for group in groups.values()
        if len({each.names for each in group}) > 1
        and (_is_marked(group) or not always_marked.issuperset(each.names for each in group))
    ]


def ties(groups: Sequence[Sequence[Made]], *, has_weights: bool) -> Ties:
    """Decides by the loaded weights. Without them it goes by the marks, as Keras 2 did."""
    found: Ties = {}
    for group in groups:
        for index, later in enumerate(group):
            for earlier in group[:index]:
                if _same_weights(earlier, later) if has_weights else _is_marked(group):
                    found[later.names] = found.setdefault(earlier.names, earlier.names)
                    break
    return found


def _plain(value: Any) -> Any:
    """A config in a form that can be hashed, without the marks."""
    if isinstance(value, dict):
        ignored = (_MARK, "module", "registered_name", "build_config")
        return frozenset((key, _plain(item)) for key, item in value.items() if key not in ignored)
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_marked(group: Sequence[Made]) -> bool:
    return any(_MARK in each.saved for each in group)


def _same_weights(first: Made, second: Made) -> bool:
    pairs = zip(first.layer.get_weights(), second.layer.get_weights(), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


def _always_marked(file: Saved) -> Iterator[Names]:
    """From Keras 2.5 on, a functional model marks what it shares, except in wrappers."""

    def places(model: Config, names: Names) -> Iterator[Names]:
        for layer in children_of(model):
            if layer["class_name"] != "TimeDistributed":
                yield (*names, name_of(layer))
            if layer["class_name"] in MODEL_CLASSES:
                yield from places(layer, (*names, name_of(layer)))

    minor = file.version.removeprefix("2.").partition(".")[0]
    is_recent = minor.isdecimal() and int(minor) >= 5
    if is_recent and file.config and file.config["class_name"] != "Sequential":
        yield from places(file.config, ())
