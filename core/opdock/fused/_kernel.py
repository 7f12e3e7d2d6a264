"""`fused.kernel`: a function on arrays as a TensorFlow op."""

import contextlib
import functools
import logging
import os
import threading
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opdock.declaration.autograph import unconverted
from opdock.declaration.op import Op
from opdock.declaration.shapes import Dim
from opdock.errors import NoKernelError, SchemaError
from opdock.fused import _language, _machine
from opdock.fused._parameters import Parameter, Parameters, Variable
from opdock.fused.op_kernel import Arguments, CompiledFunction, OpKernel
from opdock.runtime.signals import Held

Gradient: TypeAlias = Callable[[Any, Any, Any], Mapping[str, Any]]

_PYTHON_DTYPES = {bool: "bool", float: "float32"}

_log = logging.getLogger("opdock")
_lock = threading.RLock()


def _reset_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


class Function:
    """A compiled function. Call it with its inputs by keyword, eagerly or while tracing.

    It returns a named tuple of its outputs. It is compiled, or read from the cache, on first use.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        functools.update_wrapper(self, function)
        unconverted(self)
        self._function, self._name = _language.jit(function), function.__name__
        self._parameters = Parameters.of(function)
        self._inputs = {each.name: each for each in self._parameters.inputs}
        self._changed = [each.name for each in self._parameters.variables if not each.when]
        outputs = [each.name for each in self._parameters.outputs]
        self._result: Any = namedtuple("Outputs", outputs)  # type: ignore[misc]
        self._arguments: Any = namedtuple("Inputs", self._inputs)  # type: ignore[misc]
        self._gradient: Gradient | None = None
        self._compute = 0
        self._failure: str | None = None
        self._op: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"<fused kernel {self._name}({', '.join(self._inputs)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as a worker of the kit, loads the code for itself."""
        return Function, (self._function,), {"_gradient": self._gradient}

    def unavailable(self) -> str | None:
        """Say why this cannot run in this process, or return None if it can."""
        return self._failure or _machine.unavailable(variables=bool(self._parameters.variables))

    def gradient(self, function: Gradient) -> Gradient:
        """Decorate the function `(inputs, outputs, upstream)` that gives this kernel's gradient.

        It gets three named tuples of tensors, and returns the inputs' gradients by name.
        """
        self._gradient = function
        return function

    def for_op(self, op: type[Op], arguments: Arguments) -> Callable[..., Any]:
        """This function as the `fn` of a `Kernel` for the op. Outputs are matched by name.

        `arguments` takes the op's inputs and attributes by keyword, and returns this function's
        inputs by name. It may pass tensors on but not compute with them, since the bridge uses it
        to run this function directly on the op's nodes.
        """
        function = CompiledFunction(self._parameters, self._run, self._loaded_address, self.loads)
        return OpKernel(function, op, arguments)

    def load(self) -> None:
        """Compile this now if need be, and register its op, which a saved graph may hold."""
        if self._op:
            return
        if reason := _machine.unavailable(variables=bool(self._parameters.variables)):
            raise NoKernelError(f"{self._name}: the fused kernel is unavailable: {reason}")
        # Ctrl-C has to wait, since numba does not recover from an interrupted compilation.
        with _lock, Held():
            if self._op:
                return
            from opdock.fused import _loading, _registration

            self._compute, identity = _loading.load(self._function, self._parameters)
            _machine.follow_thread_setting()
            self._op = _registration.register(
                self._name, identity, self._parameters, self._compute, self._differentiate
            )

    def loads(self) -> bool:
        """Try to `load`, for a caller that has another kernel. A failure is logged once."""
        if self.unavailable():
            return False
        try:
            self.load()
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            self._failure = f"it does not compile ({type(error).__name__}: {cause})"
            _log.warning("opdock: %s is not used, since %s", self._name, self._failure)
        return self._op is not None

    def __call__(self, /, **arguments: Any) -> Any:
        return self._result._make(self._run(arguments)[0])

    def _run(self, arguments: Mapping[str, Any]) -> tuple[Sequence[Any], Any]:
        """The outputs, and what the raw op returned: with no outputs, its operation or None."""
        import tensorflow as tf

        from opdock.runtime.variables import require_distinct

        if arguments.keys() != self._inputs.keys():
            raise SchemaError(
                f"{self._name}: got the inputs ({', '.join(arguments)}), "
                f"expected ({', '.join(self._inputs)})"
            )
        is_eager, tensors = tf.executing_eagerly(), dict[str, Any]()
        for name, parameter in self._inputs.items():
            value = arguments[name]
            # An eager op converts such a value itself, several times faster.
            is_ready = is_eager and _is_plain(value, parameter)
            tensors[name] = value if is_ready else self._converted(parameter, value)
        if self._changed:
            require_distinct(self._name, {name: tensors[name] for name in self._changed})
        if self._op is None:
            self.load()
        assert self._op
        _machine.follow_thread_setting()
        returned = self._op(**{f"input_{i}": each for i, each in enumerate(tensors.values())})
        count = len(self._result._fields)
        outputs = [returned] if count == 1 else returned if count else []
        if not is_eager:
            _set_static_shapes(self._parameters, tensors, outputs)
        return outputs, returned

    def _loaded_address(self) -> int:
        self.load()
        return self._compute

    def _differentiate(self, op: Any, *upstream: Any) -> list[Any]:
        import tensorflow as tf

        if self._gradient is None:
            raise LookupError(
                f"the fused kernel {self._name} has no gradient. For a second-order gradient of "
                "an op, call it inside opdock.without_xla(), and do not name its fused kernel"
            )
        dense = [None if each is None else tf.convert_to_tensor(each) for each in upstream]
        inputs, outputs = self._arguments._make(op.inputs), self._result._make(op.outputs)
        gradients = self._gradient(inputs, outputs, self._result._make(dense))
        return [gradients.get(name) for name in self._inputs]

    def _converted(self, parameter: Parameter, value: Any) -> Any:
        import tensorflow as tf

        expected = parameter.declared.dtype
        if isinstance(parameter.declared, Variable):
            handle = getattr(value, "handle", value)
            if tf.is_tensor(handle) and handle.dtype == tf.resource:
                return handle
            expected = f"a variable of {expected}"
        else:
            if parameter.is_scalar and tf.is_tensor(value) and value.dtype == tf.int32:
                value = tf.cast(value, tf.int64)
            try:
                return tf.convert_to_tensor(value, expected)
            except (TypeError, ValueError):
                pass
        raise SchemaError(f"{self._name}: {parameter.name} is {value!r:.120}, expected {expected}")


def _is_plain(value: Any, parameter: Parameter) -> bool:
    """Whether this is a handle, or a tensor, an array or a number of the parameter's dtype."""
    import tensorflow as tf

    if isinstance(parameter.declared, Variable):
        return isinstance(value, tf.Tensor) and value.dtype is tf.resource
    if isinstance(value, tf.Tensor):
        return bool(value.dtype.name == parameter.declared.dtype)
    if type(value) is np.ndarray:
        return bool(value.dtype == parameter.declared.dtype)
    return _PYTHON_DTYPES.get(type(value)) == parameter.declared.dtype


def kernel(function: Callable[..., None]) -> Function:
    """Make a function on arrays a TensorFlow op with a compiled CPU kernel.

    Each parameter is annotated with `float`, `int` or `bool`, or with `Annotated[Array, ...]` and
    one of `Input`, `Output` and `Variable`. The declared shapes are checked before it runs.
    """
    return Function(function)


def _set_static_shapes(parameters: Parameters, tensors: Mapping[str, Any], outputs: Any) -> None:
    """Give the outputs of a new node all sizes that follow from what is known of its inputs."""
    import tensorflow as tf

    sizes: dict[str, Any] = {}
    shapes = {name: tensor.shape for name, tensor in tensors.items() if tensor.dtype != tf.resource}
    for each in parameters.inputs[len(parameters.variables) :]:
        tensor = tensors[each.name]
        if each.is_scalar:
            value = tf.get_static_value(tensor)
            if value is not None and not value.ndim:
                sizes[each.name] = value.item()
        elif each.when:
            continue
        elif each.any_shape:
            shapes.setdefault(each.any_shape, tensor.shape)
        elif tensor.shape.rank == len(each.sizes):
            for dim, size in zip(each.sizes, tensor.shape, strict=True):
                if size is not None:
                    sizes.setdefault(dim.text, size)

    def evaluated(formula: Dim) -> Any:
        with contextlib.suppress(ZeroDivisionError):
            return formula(sizes)

    for each, output in zip(parameters.outputs, outputs, strict=True):
        is_used = evaluated(each.when) if each.when else True
        if is_used and each.any_shape:
            output.set_shape(shapes.get(each.any_shape))
        elif is_used:
            found = map(evaluated, each.sizes)
            output.set_shape([None if size is None or size < 0 else int(size) for size in found])
        elif is_used is not None:
            output.set_shape([])
