"""Cuts a TensorFlow 1 saver down to the variables that a pruned graph still has."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from opdock.models.graph import graphs
from opdock.models.graph.edges import OUTPUT_SHAPES
from opdock.models.graph.graphs import producer

# RestoreV2 and SaveV2 take the path, the tensors' names and their slices. SaveV2 then the tensors.
_NAMES, _SLICES, _FIRST_TENSOR = 1, 2, 3


def cut_down(meta: Any, by_name: dict[str, Any], kept: set[str]) -> list[str]:
    """Make the saver read and write only the kept variables, and return the nodes that it names."""
    if not meta.HasField("saver_def"):
        return []
    saver = meta.saver_def
    restored: set[bytes] = set()
    for name in sorted(kept):
        if by_name[name].op == "RestoreV2" and _has_own_lists(by_name[name], by_name):
            restored |= _cut_restore(by_name[name], by_name, kept)

    restore = producer(saver.restore_op_name)
    named = [producer(saver.filename_tensor_name), restore]
    save = producer(saver.save_tensor_name)
    if save in by_name:
        writers = [
            by_name[n] for n in graphs.upstream([save], by_name) if by_name[n].op == "SaveV2"
        ]
        if restored and writers and all(_has_own_lists(writer, by_name) for writer in writers):
            for writer in writers:
                _cut_save(writer, by_name, restored)
            named.append(save)
    if restore not in kept or not _restores_anything(restore, by_name):
        meta.ClearField("saver_def")
        return []
    return [name for name in named if name in by_name]


def _restores_anything(name: str, by_name: dict[str, Any]) -> bool:
    return any(by_name[each].op != "NoOp" for each in graphs.upstream([name], by_name))


def _has_own_lists(node: Any, by_name: dict[str, Any]) -> bool:
    """Whether the names and slices are constants that were made for this node, as a Saver does."""
    lists = [by_name[producer(name)] for name in node.input[_NAMES:_FIRST_TENSOR]]
    return all(each.op == "Const" and each.name.startswith(f"{node.name}/") for each in lists)


def _cut_restore(node: Any, by_name: dict[str, Any], kept: set[str]) -> set[bytes]:
    """Drop the outputs that no kept node reads, and return the checkpoint keys of the others."""
    uses = [
        (by_name[name], position, int(reference.partition(":")[2] or 0))
        for name in kept
        for position, reference in enumerate(graphs.split_inputs(by_name[name])[0])
        if producer(reference) == node.name
    ]
    indices = sorted({index for _, _, index in uses})
    renumbered = {old: new for new, old in enumerate(indices)}
    for consumer, position, index in uses:
        consumer.input[position] = f"{node.name}:{renumbered[index]}"
    _keep_entries(node, by_name, indices)
    return set(_keys(node, by_name))


def _cut_save(node: Any, by_name: dict[str, Any], restored: set[bytes]) -> None:
    indices = [index for index, key in enumerate(_keys(node, by_name)) if key in restored]
    data, controls = graphs.split_inputs(node)
    tensors = data[_FIRST_TENSOR:]
    if indices:
        node.input[:] = [*data[:_FIRST_TENSOR], *(tensors[index] for index in indices), *controls]
        _keep_entries(node, by_name, indices)
        return
    # A shard must write something, so it writes the list of its own keys.
    node.input[:] = [*data[:_FIRST_TENSOR], data[_NAMES], *controls]
    _set_strings(by_name[producer(data[_NAMES])], [f"{node.name}/empty".encode()])
    _set_strings(by_name[producer(data[_SLICES])], [b""])
    node.attr["dtypes"].list.type[:] = [tf.string.as_datatype_enum]


def _keys(node: Any, by_name: dict[str, Any]) -> list[bytes]:
    return _strings(by_name[producer(node.input[_NAMES])])


def _keep_entries(node: Any, by_name: dict[str, Any], indices: Sequence[int]) -> None:
    for reference in node.input[_NAMES:_FIRST_TENSOR]:
        constant = by_name[producer(reference)]
        strings = _strings(constant)
        _set_strings(constant, [strings[index] for index in indices])
    dtypes = node.attr["dtypes"].list.type
    dtypes[:] = [dtypes[index] for index in indices]
    node.attr.pop(OUTPUT_SHAPES, None)


def _strings(constant: Any) -> list[bytes]:
    return list(tf.make_ndarray(constant.attr["value"].tensor))


def _set_strings(constant: Any, strings: list[bytes]) -> None:
    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(strings, tf.string))
    constant.attr.pop(OUTPUT_SHAPES, None)
