"""Turns a model into tasks: one for each distinct node and each kernel that is asked for."""

import collections
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opdock import ExpectedFailure, Kernel, Registry
from opdock.extend import did_you_mean
from opdock.extend.models import NodeCall, node_calls
from opdock_conformance import devices, environment
from opdock_conformance.assignment import Plan
from opdock_conformance.errors import UsageError
from opdock_conformance.expectations import find_stale
from opdock_conformance.model import store
from opdock_conformance.model.judging import arrays_of, kernel_for, variant_of
from opdock_conformance.options import ModelOptions, Options
from opdock_conformance.results import Result, Task

CHECK = "values.model"


def plan(registry: Registry, options: Options, entries: Sequence[ExpectedFailure] = ()) -> Plan:
    """`entries` are the expected failures in the user's file. Those of plugins excuse no node."""
    assert options.model is not None
    backend, device = devices.find(options.device or "/CPU:0", registry)
    kernels = list(dict.fromkeys(options.kernels or ["native"]))
    for name in kernels:
        _check_kernel_name(registry, name)

    tasks: list[Task] = []
    for call, dtype, nodes in _distinct(registry, options.model, options):
        for name in kernels:
            task = Task(
                id="/".join([call.op, name, backend.name, dtype, CHECK, nodes[0]]),
                plugin="model",
                op=call.op,
                kernel=name,
                backend=backend.name,
                dtype=dtype,
                check=CHECK,
                checks_version=2,
                device=device,
                nodes=nodes,
            )
            obstacle = call.obstacle or _obstacle(registry, call, name)
            tasks.append(Result.of(task, "skipped", obstacle) if obstacle else task)
    if not tasks:
        raise UsageError(f"no node of {options.model.path} is selected")

    def tasks_of(op: str) -> list[Task]:
        return [task for task in tasks if task.op == op]

    stale = [] if options.ops else find_stale(entries, {task.op for task in tasks}, tasks_of)
    return Plan(tasks, [], {}, [], environment.describe(), stale)


def distinctly_named(calls: Iterator[NodeCall]) -> Iterator[NodeCall]:
    """Add a number to the name of a node whose function is called more than once."""
    seen: collections.Counter[str] = collections.Counter()
    for call in calls:
        seen[call.node] += 1
        yield replace(call, node=f"{call.node}#{seen[call.node]}") if seen[call.node] > 1 else call


def _distinct(
    registry: Registry, model: ModelOptions, options: Options
) -> list[tuple[NodeCall, str, list[str]]]:
    """Return each distinct call with its dtype and nodes. Its arrays go to the store."""
    found: dict[object, tuple[NodeCall, str, list[str]]] = {}
    for call in distinctly_named(node_calls(model.path, model.inputs, options.seed, registry)):
        dtype = "-" if call.obstacle else variant_of(registry, call).dtype
        if options.ops and call.op not in options.ops:
            continue
        if options.dtypes and dtype not in options.dtypes:
            continue
        key = (call.op, call.obstacle or _fingerprint(registry, call))
        if key not in found:
            if not call.obstacle:
                store.save(model, call)
            found[key] = (replace(call, inputs={}), dtype, [])
        found[key][2].append(call.node)
    return list(found.values())


def _fingerprint(registry: Registry, call: NodeCall) -> bytes:
    """Nodes are alike if their attributes, shapes, constants and integers are."""
    digest = hashlib.sha256(repr((sorted(call.attrs.items()), call.is_constant)).encode())
    for label, array in arrays_of(registry, call).items():
        digest.update(repr((label, array.dtype, array.shape, label in call.constants)).encode())
        if array.dtype.kind == "O":
            digest.update(repr(array.tolist()).encode())
        elif label in call.constants or array.dtype.kind in "iu":
            digest.update(array.tobytes())
    return digest.digest()


def _obstacle(registry: Registry, call: NodeCall, name: str) -> str | None:
    """Say why this kernel is not judged on the call, or return None."""
    kernel = kernel_for(registry, call.op, name)
    if kernel is None:
        return f"its op has no kernel {name!r}"
    if kernel.only_when_named and call.is_constant:
        return "it does not depend on the input's values, so the converter works it out"
    if any(arg.opaque for arg in registry.op(call.op).schema.input_args.values()):
        return "it needs another node's private data"
    return None


def _check_kernel_name(registry: Registry, name: str) -> None:
    kernels: dict[str, Kernel] = {kernel.name: kernel for kernel in registry.kernels()}
    if name != "native" and name not in kernels:
        raise UsageError(
            f"there is no kernel {name!r}{did_you_mean(name, kernels)} "
            f"(kernels: {', '.join(sorted({'native', *kernels}))})"
        )
