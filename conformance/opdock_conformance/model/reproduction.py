"""Judges one node of a model again, as the scripts in reports do."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import opdock
from opdock import Registry
from opdock_conformance.errors import UsageError
from opdock_conformance.options import DeclaredTolerance, Options


def reproduce_node(
    *,
    model: str,
    node: str,
    kernel: str,
    device: str,
    inputs: Mapping[str, Any] | Sequence[str] = (),
    seed: int = 0,
    tolerances: Sequence[tuple[str, str, float, float]] = (),
    plugins: Sequence[object] | None = None,
) -> None:
    """Run the model up to this node, and judge the node in this process.

    It raises `AssertionError` if the kernel is wrong, and `UnsupportedError` if it lacks the node.
    """
    # Deferred: these imports load TensorFlow.
    from opdock.extend.models import node_calls
    from opdock_conformance import devices
    from opdock_conformance.checks.check import NotApplicable
    from opdock_conformance.model.judging import Node
    from opdock_conformance.model.planning import distinctly_named

    devices.configure()
    registry = opdock.default_registry() if plugins is None else Registry(plugins)
    options = Options(seed=seed, tolerances=tuple(DeclaredTolerance(*t) for t in tolerances))
    calls = distinctly_named(node_calls(model, inputs, seed, registry))
    call = next((call for call in calls if call.node == node and not call.obstacle), None)
    if call is None:
        raise UsageError(f"{model} has no node {node!r} that can be judged")
    judged = Node(registry, options, call, kernel, devices.find(device, registry)[1])
    for case in judged.cases():
        with suppress(NotApplicable):
            judged.check(case)
