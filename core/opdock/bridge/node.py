"""Runs a graph's node as an eager `call`: inputs in, validation, the kernel, outputs out."""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.bridge import choice
from opdock.bridge.kernel_api import Context
from opdock.declaration.invocation import Invocation
from opdock.declaration.op import Op, settings_of
from opdock.errors import PluginError, SchemaError
from opdock.fused.op_kernel import OpKernel
from opdock.registry.registry import Registry
from opdock.registry.replacement import accelerator_for, accelerators
from opdock.registry.selection import CallMode
from opdock.runtime import _tf_private
from opdock.runtime.opdefs import arg_types

_REMEMBERED_SHAPES = 256

_updating = threading.RLock()
"""Held by a kernel that works on copies of variables, so that no other loses its update."""


class _NodeStack(threading.local):
    nodes: tuple["BridgedNode", ...] = ()


_running = _NodeStack()


class BridgedNode:
    """Runs all nodes that have one op, one device and the same attributes."""

    def __init__(self, node_def: Any, registry: Registry, mode: CallMode = "eager") -> None:
        definition = _tf_private.op_def(node_def.op)
        self.op: str = node_def.op
        self.is_stateful: bool = definition.is_stateful
        self._node_def, self._registry, self._mode = node_def, registry, mode
        self._inputs = [_dtypes(arg, node_def) for arg in definition.input_arg]
        self._outputs = [_dtypes(arg, node_def) for arg in definition.output_arg]
        self.shortcut = 0
        """Once a run has been large enough for a fused kernel, what `OpKernel.bind` returned."""
        self._has_accelerator = bool(accelerators(registry, self.op))
        self._accelerator = functools.lru_cache(_REMEMBERED_SHAPES)(self._find_accelerator)

    def check_not_running(self) -> None:
        if self in _running.nodes:
            raise PluginError(
                f"{self.op}: kernel {self._kernel_name!r} calls the op that it implements, "
                "and TensorFlow has no CPU kernel of its own for that call"
            )

    @functools.cached_property
    def builder(self) -> Op:
        return choice.builder(self._node_def, self._registry, self._mode)

    @property
    def _kernel_name(self) -> str | None:
        return settings_of(self.builder).kernel

    def run(self, context: Context) -> None:
        self.check_not_running()
        if self._has_accelerator and not self.shortcut:
            self._look_for_shortcut(context)
        if self.shortcut:
            context.run_shortcut(self.shortcut)
            return
        outer, _running.nodes = _running.nodes, (*_running.nodes, self)
        try:
            with _tf_private.plain_eager_mode(), tf.device(None), tf.device(self._device):
                with _inputs(context, [t for group in self._inputs for t in group]) as inputs:
                    outputs = self._checked(self.builder.call(**self.named(inputs)))
                for index, tensor in enumerate(outputs):
                    context.set_output(
                        index, tensor.dtype, np.asarray(_tf_private.eager_view(tensor))
                    )
        finally:
            _running.nodes = outer

    def _look_for_shortcut(self, context: Context) -> None:
        dtypes = [dtype for group in self._inputs for dtype in group]
        if tf.resource in dtypes or any(len(group) != 1 for group in self._inputs):
            return
        found = self._accelerator(tuple(map(context.input_shape, range(len(dtypes)))))
        if found:
            kernel, attrs = found
            # A node that is not stateful may be run by Grappler, outside a Session.
            threads = context.intra_op_threads() if self.is_stateful else 0
            self.shortcut = kernel.bind(attrs, threads)

    def _find_accelerator(
        self, shapes: tuple[tuple[int, ...], ...]
    ) -> tuple[OpKernel, dict[str, Any]] | None:
        """The fused kernel for inputs of these shapes, and the attributes that it takes."""
        schema = self.builder.schema
        # Only shapes count here, so all arrays are views of a single zero.
        inputs = [
            np.broadcast_to(np.zeros((), dtype.as_numpy_dtype), shape)
            for (dtype,), shape in zip(self._inputs, shapes, strict=True)
        ]
        try:
            attrs = dict(settings_of(self.builder).attrs)
            call = Invocation.of_arrays(schema, attrs, self.named(inputs))
        except SchemaError:
            return None  # The ordinary way reports it, if the real inputs are mistaken too.
        kernel = accelerator_for(self._registry, call)
        if kernel and isinstance(kernel.fn, OpKernel) and kernel.fn.can_be_bound:
            return (kernel.fn, call.kernel_attrs) if kernel.fn.loads() else None
        return None

    def named(self, inputs: Iterable[Any]) -> dict[str, Any]:
        """The node's flat inputs as `call` takes them."""
        remaining = iter(inputs)
        args = self.builder.schema.input_args.values()
        return {
            arg.name: [next(remaining) for _ in dtypes] if arg.count else next(remaining)
            for arg, dtypes in zip(args, self._inputs, strict=True)
        }

    @functools.cached_property
    def _device(self) -> str:
        # A Session may have more CPUs than eager mode has.
        index = tf.DeviceSpec.from_string(self._node_def.device).device_index or 0
        return f"/CPU:{index if index < len(tf.config.list_logical_devices('CPU')) else 0}"

    def _checked(self, results: Sequence[Any]) -> list[tf.Tensor]:
        """The flat outputs. The nodes that read them trust their number and dtypes."""
        flat = []
        args = self.builder.schema.output_args.values()
        for arg, result, expected in zip(args, results, self._outputs, strict=True):
            tensors = [_as_tensor(value) for value in arg.elements(result)]
            if (dtypes := [tensor.dtype for tensor in tensors]) != expected:
                raise PluginError(
                    f"{self.op}: kernel {self._kernel_name!r} gave {arg.name} as "
                    f"{_listed(dtypes)}, expected {_listed(expected)}"
                )
            flat += tensors
        return flat


@contextmanager
def _inputs(context: Context, dtypes: Sequence[tf.DType]) -> Iterator[list[Any]]:
    """Tensors, and copies of variables, whose changed elements are written back on success.

    Eager mode cannot reach a Session's variables. Nor can their locks be held meanwhile: a node
    that blocked on one might take the only thread that the kernel's own functions could run on.
    """

    def tensor(index: int) -> tf.Tensor:
        return _tf_private.eager_tensor(context.input(index), dtypes[index])

    if tf.resource not in dtypes:
        yield [tensor(index) for index in range(len(dtypes))]
        return
    with _updating:
        variables = [index for index, dtype in enumerate(dtypes) if dtype == tf.resource]
        before, copies, by_address = {}, {}, {}
        for index in variables:
            with context.variable(index) as memory:
                before[index] = memory.copy()
                address = memory.ctypes.data if memory.size else object()
            # A variable that is given twice gets one copy, so that validation sees it.
            if address not in by_address:
                by_address[address] = _tf_private.ResourceVariable(before[index], trainable=False)
            copies[index] = by_address[address]
        yield [copies[i].handle if i in copies else tensor(i) for i in range(len(dtypes))]
        for index, copy in copies.items():
            after = np.asarray(copy.numpy())
            with context.variable(index) as memory:
                np.copyto(memory, after, where=after != before[index])


def _as_tensor(value: Any) -> tf.Tensor:
    return value if type(value) is _tf_private.EagerTensor else tf.convert_to_tensor(value)


def _dtypes(arg: Any, node_def: Any) -> list[tf.DType]:
    """Return the dtype of each tensor of an OpDef's argument."""
    return list(map(tf.as_dtype, arg_types(arg, node_def)))


def _listed(dtypes: Sequence[tf.DType]) -> str:
    return ", ".join(dtype.name for dtype in dtypes) or "no tensors"
