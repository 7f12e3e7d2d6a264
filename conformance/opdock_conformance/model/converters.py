"""Finds the converter behind a kernel's name. TensorFlow's own graph optimizer is one too."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from opdock import Array, Kernel, Registry
from opdock.extend import Converter, Program, Run, Switch, did_you_mean
from opdock.extend.models import as_array, as_function, specs_of
from opdock.extend.tensorflow import parse_device
from opdock_conformance.errors import UsageError
from opdock_conformance.model.nodes import arguments_of

_OPTIMIZERS = (
    *("arithmetic_optimization", "remapping", "constant_folding", "layout_optimizer"),
    *("shape_optimization", "loop_optimization", "dependency_optimization"),
)
_SCRIPT = """
def run(function, inputs):
    with tf.device(DEVICE):
        return function(*inputs)
"""


def kernel_named(registry: Registry, name: str) -> Kernel | None:
    """Return one of the kernels of this name, or None for TensorFlow's own."""
    if name == "native":
        return None
    kernels = {kernel.name: kernel for kernel in registry.kernels()}
    if name not in kernels:
        raise UsageError(
            f"there is no kernel {name!r}{did_you_mean(name, kernels)} "
            f"(kernels: {', '.join(sorted({'native', *kernels}))})"
        )
    return kernels[name]


def kernel_for(registry: Registry, op: str, name: str) -> Kernel | None:
    """Return the op's kernel of this name. A runtime makes one for an op that has none."""
    if name == "native":
        return Kernel.native(op)
    if registered := [kernel for kernel in registry.kernels(op) if kernel.name == name]:
        return registered[0]
    makers = (kernel.for_op for kernel in registry.kernels() if kernel.name == name)
    make = next(filter(None, makers), None)
    return make(op) if make else None


def kernel_obstacle(kernel: Kernel, device: str) -> str:
    """Say why this kernel can run no graph at all on the device."""
    if kernel.unavailable and (missing := kernel.unavailable()):
        return missing
    if parse_device(device).device_type != "CPU" and tuple(kernel.backends) == ("cpu",):
        return f"the kernel does not run on {device}"
    return ""


def converter_of(registry: Registry, name: str) -> Converter:
    kernel = kernel_named(registry, name)
    if kernel is None:
        return _native()
    return kernel.converter or Converter(functools.partial(_with_kernels, registry, name))


def _native() -> Converter:
    def without(option: str, value: bool, stage: str) -> Switch:
        how = f"tf.config.optimizer.set_experimental_options({{{option!r}: {value}}})"
        return Switch(stage, how, functools.partial(_as_tf_function, options={option: value}))

    switches = [without(option, False, f"Grappler's {option}") for option in _OPTIMIZERS]
    switches.append(without("disable_meta_optimizer", True, "Grappler"))
    return Converter(
        _as_tf_function,
        reads_saved_models=True,
        keeps_variables=True,
        switches=switches,
        script=_SCRIPT,
    )


def _as_tf_function(program: Program, options: Mapping[str, bool] | None = None) -> Run:
    with _as_users_run_it(program.device, options or {}):
        function = tf.function(as_function(program), specs_of(program), autograph=False)
        function.get_concrete_function()

    def run(arrays: Sequence[Array]) -> list[Array]:
        with _as_users_run_it(program.device, options or {}):
            return [as_array(tensor.numpy()) for tensor in function(*arrays)]

    return run


@contextlib.contextmanager
def _as_users_run_it(device: str, options: Mapping[str, bool]) -> Iterator[None]:
    """A node that the device lacks runs on the CPU, as it does by default."""
    was_soft = tf.config.get_soft_device_placement()
    needs_soft = tf.DeviceSpec.from_string(device).device_type != "CPU"
    tf.config.set_soft_device_placement(was_soft or needs_soft)
    if options:
        tf.config.optimizer.set_experimental_options(options)
    try:
        with tf.device(device):
            yield
    finally:
        if options:
            tf.config.optimizer.set_experimental_options({k: not v for k, v in options.items()})
        tf.config.set_soft_device_placement(was_soft)


def _with_kernels(registry: Registry, name: str, program: Program) -> Run:
    """For kernels that are no runtime: they run their own ops, and TensorFlow runs the rest."""
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(program.graph_def(), name="")
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.compat.v1.Session(graph=graph, config=config)
    nodes = [node for node in graph.get_operations() if node.inputs and graph.is_fetchable(node)]
    kernels = {op: kernel_for(registry, op, name) for op in {node.type for node in nodes}}

    def run(arrays: Sequence[Array]) -> list[Array]:
        feed = {port.tensor: array for port, array in zip(program.inputs, arrays, strict=True)}
        for node in nodes:
            if (kernel := kernels[node.type]) and serves(kernel, node):
                values = map(tf.constant, session.run(list(node.inputs), feed))
                with tf.device(program.device):
                    results = kernel.fn(**arguments_of(registry, node, list(values)))
                pairs = zip(node.outputs, tf.nest.flatten(results), strict=True)
                feed |= {tensor.name: as_array(value.numpy()) for tensor, value in pairs}
        return list(map(as_array, session.run([port.tensor for port in program.outputs], feed)))

    return run


def serves(kernel: Kernel, node: tf.Operation) -> bool:
    if any(tensor.dtype in (tf.resource, tf.variant) for tensor in (*node.inputs, *node.outputs)):
        return False
    return not kernel.dtypes or "T" not in node.node_def.attr or node.get_attr("T") in kernel.dtypes
