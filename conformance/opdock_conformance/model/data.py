"""Reads `--data`, and parts it into calls."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend import Port, did_you_mean
from opdock.extend.testing import numbers
from opdock_conformance.errors import UsageError
from opdock_conformance.model.truth import Call
from opdock_conformance.options import MAX_DATA_BYTES

MAX_CALL_ELEMENTS = 2**21
"""More rows than hold this many elements go into several calls, if the batch size is open."""


def calls_of(data: Any, ports: Sequence[Port]) -> list[Call]:
    """`data` is a file, an array or arrays by name."""
    label = str(data) if isinstance(data, Path) else "data"
    given = _by_port(_read(data) if isinstance(data, Path) else data, ports, label)
    arrays = [_converted(given[port.name], port, label) for port in ports]
    rows = _rows_of_a_call(arrays, ports)
    parts = [_parts(array, port, rows, label) for array, port in zip(arrays, ports, strict=True)]
    counts = {port.name: len(own) for port, own in zip(ports, parts, strict=True)}
    if len(set(counts.values()) - {1}) > 1:
        raise UsageError(f"{label}: the inputs have data for different numbers of calls: {counts}")
    return [
        [own[turn % len(own)] for own in parts] for turn in range(max(counts.values(), default=1))
    ]


def with_other_batch(call: Call, ports: Sequence[Port]) -> Call | None:
    """Return the call with another size on each open first axis, or None if there is none."""
    if not any(map(has_open_batch, ports)):
        return None
    return [
        (array[:1] if len(array) > 1 else np.concatenate([array, array]))
        if has_open_batch(port)
        else array
        for array, port in zip(call, ports, strict=True)
    ]


def has_open_batch(port: Port) -> bool:
    return port.shape is not None and port.shape[:1] == (None,)


def described(port: Port) -> str:
    return f"{port.dtype} of {'any shape' if port.shape is None else f'shape {port.shape}'}"


def _read(path: Path) -> Any:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        else:
            size = path.stat().st_size
        if size > MAX_DATA_BYTES:
            raise UsageError(f"{path} holds {size} bytes, expected at most {MAX_DATA_BYTES}")
        stored = np.load(path, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return stored
        with stored:
            return {name: stored[name] for name in stored.files}
    except UsageError:
        raise
    except Exception as error:  # numpy and zipfile raise many kinds for a damaged file.
        cause = str(error)
        if "pickle" in cause:
            cause = "it is another kind of file, or holds Python objects, which are never unpickled"
        raise UsageError(
            f"{path} is no .npy or .npz file of numbers or text, as np.savez writes: {cause:.200}"
        ) from None


def _by_port(data: Any, ports: Sequence[Port], label: str) -> Mapping[str, Any]:
    names = [port.name for port in ports]
    wanted = "; ".join(f"{port.name}, {described(port)}" for port in ports) or "none"
    if not isinstance(data, Mapping) or list(data) == ["arr_0"]:
        if len(ports) != 1:
            raise UsageError(f"{label} is one array with no name, expected the inputs {wanted}")
        return {names[0]: data["arr_0"] if isinstance(data, Mapping) else data}
    by_name = {str(name).removesuffix(":0"): value for name, value in data.items()}
    for name in by_name:
        if name not in names:
            hint = did_you_mean(name, names)
            raise UsageError(f"{label} has {name!r}, which is no input{hint} (inputs: {wanted})")
    for port in ports:
        if port.name not in by_name:
            raise UsageError(f"{label} lacks the input {port.name}, expected {described(port)}")
    return by_name


def _converted(value: Any, port: Port, label: str) -> Array:
    """Floats are rounded to the input's dtype. Nothing else may change a value."""
    array = np.asarray(value)
    problem = f"{label}: the input {port.name} is {array.dtype} of shape {array.shape}"
    mistake = UsageError(f"{problem}, expected {described(port)}")
    if port.dtype == "string":
        if not all(isinstance(text, str | bytes) for text in array.flat):
            raise mistake
        texts = [text.encode() if isinstance(text, str) else bytes(text) for text in array.flat]
        return np.array(texts, object).reshape(array.shape)
    dtype = numbers.numpy_dtype(port.dtype)
    is_inexact = numbers.is_inexact(port.dtype)
    kinds = "iubfc" if numbers.is_complex(port.dtype) else "iubf" if is_inexact else "iub"
    if array.dtype.kind not in kinds and array.dtype != dtype:
        raise mistake
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C", copy=False)
    if (np.isfinite(converted) != np.isfinite(array) if is_inexact else converted != array).any():
        raise UsageError(f"{problem}, with values that do not fit; expected {described(port)}")
    return converted


def _rows_of_a_call(arrays: Sequence[Array], ports: Sequence[Port]) -> int | None:
    """Return how many rows of an open batch go into one call, or None for all."""
    batched = [a for a, port in zip(arrays, ports, strict=True) if has_open_batch(port)]
    lengths = {len(array) for array in batched if array.ndim}
    if len(lengths) != 1 or any(array.ndim < 2 for array in batched):
        return None
    elements = sum(array.size for array in batched) // max(lengths.pop(), 1)
    return max(MAX_CALL_ELEMENTS // max(elements, 1), 2)


def _parts(array: Array, port: Port, rows: int | None, label: str) -> list[Array]:
    """The data may hold several calls: on an axis of its own, or as several batches."""
    shape = port.shape
    if shape is None:
        return [array]
    if _fits(array.shape, shape):
        if not (rows and has_open_batch(port) and len(array)):
            return [array]
        return [array[start : start + rows] for start in range(0, len(array), rows)]
    if array.ndim and len(array) and _fits(array.shape[1:], shape):
        return [array[index, ...] for index in range(len(array))]
    batch = shape[0] if shape and array.size and _fits(array.shape, (None, *shape[1:])) else None
    if batch and len(array) % batch == 0:
        return np.split(array, len(array) // batch)
    raise UsageError(
        f"{label}: the input {port.name} has shape {array.shape}, expected {described(port)}"
    )


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(
        size in (None, given) for given, size in zip(shape, wanted, strict=True)
    )
