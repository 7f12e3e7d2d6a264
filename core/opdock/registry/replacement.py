"""The CPU kernels that can replace TensorFlow's own, for the bridge and for `port`."""

from collections.abc import Iterator

from opdock.contracts.kernel import Kernel
from opdock.declaration.invocation import Invocation
from opdock.declaration.op import Op, settings_of
from opdock.registry.loading import Plugin
from opdock.registry.registry import Registry
from opdock.registry.selection import Mode, Request, select


def replacements(registry: Registry, op: str) -> dict[Kernel, Plugin]:
    """An op's CPU kernels, less the native one and those that run only when they are named."""
    return {
        kernel: registry.owner(kernel)
        for kernel in registry.kernels(op)
        if "cpu" in kernel.backends and not kernel.is_native and not kernel.only_when_named
    }


def ranked_replacements(
    registry: Registry, builder: Op, dtype: str | None, mode: Mode
) -> Iterator[Kernel]:
    """The replacements that serve a node with this builder's attributes, the best first.

    With `mode="traced"` each traces to stock ops. A tie raises `PluginError` when it is reached.
    """
    request = _request(registry, builder, dtype, mode)
    remaining = replacements(registry, request.op)
    while (explanation := select(request, remaining)).winner or explanation.is_tie:
        kernel = explanation.resolve()
        del remaining[kernel]
        yield kernel


def best_replacement(registry: Registry, builder: Op, dtype: str | None, mode: Mode) -> Kernel:
    """The first of `ranked_replacements`. If there is none, `NoKernelError` gives the reasons."""
    request = _request(registry, builder, dtype, mode)
    return select(request, replacements(registry, request.op)).resolve()


def _request(registry: Registry, builder: Op, dtype: str | None, mode: Mode) -> Request:
    op = builder.schema.name
    call = Invocation.hypothetical(builder.schema, dict(settings_of(builder).attrs), dtype)
    gradient = registry.declaration(op).differentiable
    return Request(op, "cpu", dtype, call=call, mode=mode, gradient=gradient)
