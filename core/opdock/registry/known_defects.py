"""The plugins' records of defects as plain data, for `opdock show` and the manual."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from opdock.contracts.expected import Example, ExpectedFailure
from opdock.registry.registry import Registry

_MAX_PRINTED_ELEMENTS = 32
_OF_CHAINS = "values.chain"
_FAILURES = {
    "value": "a wrong value",
    "nan": "NaN",
    "infinity": "an infinity",
    "finite": "a finite number in place of NaN or an infinity",
    "shape": "a wrong shape",
    "no_gradient": "no gradient",
    "error": "an error",
    "accepted": "no error for a mistaken call",
    "crash": "a crash",
    "other": "a failed check",
}


def describe_defects(registry: Registry, ops: Sequence[str]) -> list[dict[str, Any]]:
    """One description for each record that names any of these ops."""
    described = []
    for plugin, entry in _records(registry):
        # A chain's patterns are for several ops together, and name no single one.
        patterns = [p for p in entry.op.split() if entry.check != _OF_CHAINS or p.isalnum()]
        if named := [op for op in ops if any(fnmatchcase(op, each) for each in patterns)]:
            examples = [each for each in entry.examples if each.op in ("", *named)]
            described.append(
                {
                    "plugin": plugin,
                    "ops": named,
                    "reason": entry.reason,
                    "where": _where(entry),
                    "failure": _failure(entry),
                    "examples": [_example(each.op or named[0], each) for each in examples],
                }
            )
    return described


def describe_chain_defects(registry: Registry) -> list[dict[str, Any]]:
    """One description for each record of a fault that chains show."""
    return [
        {
            "plugin": plugin,
            "reason": entry.reason,
            "where": _where(entry),
            "failure": _failure(entry),
            "examples": [_example("", each) for each in entry.examples],
        }
        for plugin, entry in _records(registry)
        if entry.check == _OF_CHAINS
    ]


def _records(registry: Registry) -> Iterator[tuple[str, ExpectedFailure]]:
    """Unlike `Registry.expected_failures`, this has the defects that no check shows too."""
    for kernel in registry.kernels():
        for defect in kernel.defects:
            entry = defect.expected_failure(registry.op(kernel.op_name), kernel.name)
            sentence = f"{defect.reason[:1].upper()}{defect.reason[1:]}."
            yield registry.owner(kernel).name, replace(entry, reason=sentence)
    for plugin, entry in registry.collect("opdock_expected_failures", ExpectedFailure):
        yield plugin.name, entry


def _where(entry: ExpectedFailure) -> str:
    backends = "every device" if entry.backend == "*" else " and ".join(entry.backend.split())
    parts = [
        f"{entry.kernel} on {backends}",
        entry.dtype != "*" and ", ".join(entry.dtype.split()),
        entry.tensorflow and f"TensorFlow {entry.tensorflow}",
        *(f"{name} {value}" for name, value in (entry.environment or {}).items()),
        *(f"{name}={value!r}" for name, value in (entry.attrs or {}).items()),
        entry.evidence == "read" and "read in the source, and not seen",
        entry.evidence == "seen" and not entry.strict and "not in every run or on every machine",
    ]
    return "; ".join(part for part in parts if part)


def _failure(entry: ExpectedFailure) -> str:
    words = {**_FAILURES, "error": " or ".join(entry.raises.split()) or _FAILURES["error"]}
    kinds = ", or ".join(words[kind] for kind in entry.failure.split())
    return f"{kinds}, in {', '.join(entry.tensor.split())}" if kinds and entry.tensor else kinds


def _example(op: str, example: Example) -> str:
    arguments = ", ".join(f"{name}={_source(value)}" for name, value in example.arguments.items())
    if example.chain:
        remark = ", with an open batch" if example.open_batch else ""
        return f"{example.chain}  # {arguments}{remark}"
    sizes = [f"{name} = {size}" for name, size in example.sizes.items()]
    return f"{op}({arguments})  # {', '.join([example.dtype, *sizes, f'check {example.check}'])}"


def _source(value: Any) -> str:
    """The value as one would type it. Of a long array with several values, only the ends."""
    if isinstance(value, list) and len(value) <= _MAX_PRINTED_ELEMENTS:
        return f"[{', '.join(map(_source, value))}]"
    if not isinstance(value, list | np.ndarray | np.generic):
        return repr(value)
    array = np.asarray(value)
    shape, values = list(array.shape), array.ravel()
    if array.ndim and (values == values[:1]).all():
        first = values[0].item() if values.size else 0
        makers = {0: f"np.zeros({shape})", 1: f"np.ones({shape})"}
        return makers.get(first, f"np.full({shape}, {first!r})")
    if array.ndim <= 2 and array.size <= _MAX_PRINTED_ELEMENTS:
        return repr(array.tolist())
    flat = repr(values.tolist())
    if array.size > _MAX_PRINTED_ELEMENTS:
        flat = f"{repr(values[:4].tolist())[:-1]}, ..., {repr(values[-2:].tolist())[1:]}"
    return f"np.reshape({flat}, {shape})"
