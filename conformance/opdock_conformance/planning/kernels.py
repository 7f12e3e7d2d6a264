"""Selects the kernels that the options ask for."""

import difflib
from collections.abc import Sequence

from opdock import Kernel, Registry, UnknownOpError
from opdock_conformance.errors import UsageError
from opdock_conformance.options import Options


def selected_kernels(registry: Registry, options: Options) -> list[Kernel]:
    for name in options.plugins:
        registry.plugin(name)
    if options.ops:
        kernels = [kernel for op in dict.fromkeys(options.ops) for kernel in registry.kernels(op)]
    else:
        kernels = registry.kernels()
        if options.plugins:
            kernels += _native_kernels_of_named_specs(registry, options.plugins)
    kernels = [kernel for kernel in kernels if _is_of_plugins(registry, kernel, options)]
    for name in options.kernels:
        if kernels and all(kernel.name != name for kernel in kernels):
            raise unknown_name("kernel", name, [kernel.name for kernel in kernels])
    if options.kernels:
        kernels = [kernel for kernel in kernels if kernel.name in options.kernels]
    else:
        kernels = [
            kernel
            for kernel in kernels
            if not kernel.only_when_named or registry.owner(kernel).name in options.plugins
        ]
    return [kernel for kernel in kernels if _is_accepted(registry, kernel)]


def _is_accepted(registry: Registry, kernel: Kernel) -> bool:
    """The registry checks some kernels against their op only once that op is looked up."""
    try:
        return kernel in registry.kernels(kernel.op_name)
    except UnknownOpError:
        return False


def _native_kernels_of_named_specs(registry: Registry, plugins: Sequence[str]) -> list[Kernel]:
    kernels = []
    for op, (plugin, _) in registry.named_specs().items():
        if plugin.name in plugins:
            try:
                kernels += [k for k in registry.kernels(op) if is_tensorflows(registry, k)]
            except UnknownOpError as error:
                plugin.report(f"an OpSpec names an unknown op: {error}")
    return kernels


def _is_of_plugins(registry: Registry, kernel: Kernel, options: Options) -> bool:
    if not options.plugins or registry.owner(kernel).name in options.plugins:
        return True
    op = kernel.op_name
    if kernel.only_when_named and kernel.name in options.kernels:  # A plugin's ops on a runtime.
        named = registry.named_specs().get(op)
        return (named[0] if named else registry.owner(op)).name in options.plugins
    if plugin_of(registry, kernel) not in options.plugins:
        return False
    # A plugin that gives an op both a spec and a kernel asks for its own kernel to be judged.
    return bool(options.kernels) or all(
        registry.owner(other).name not in options.plugins for other in registry.kernels(op)
    )


def is_tensorflows(registry: Registry, kernel: Kernel) -> bool:
    """Whether no plugin registered it: it is the native kernel of an op with no declaration."""
    return kernel.is_native and registry.owner(kernel) not in registry.plugins()


def plugin_of(registry: Registry, kernel: Kernel) -> str:
    """The plugin that registered the kernel, or that gave TensorFlow's own kernel its spec."""
    named = registry.named_specs().get(kernel.op_name)
    if named and is_tensorflows(registry, kernel):
        return named[0].name
    return registry.owner(kernel).name


def can_be_judged(registry: Registry, kernel: Kernel) -> bool:
    spec = registry.spec(kernel.op_name)
    return bool(spec.reference or spec.scenarios)


def no_reference(op: str) -> str:
    return f"{op} has no reference, so it cannot be judged; a plugin's OpSpec gives an op one"


def unknown_name(kind: str, name: str, known: list[str]) -> UsageError:
    names = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(name, names) or [n for n in names if "." not in n]
    return UsageError(
        f"no {kind} {name!r} is among those selected; did you mean {', '.join(nearest)}?"
    )
