"""`fused.kernel`: a function on arrays as a TensorFlow op."""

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
from opdock.errors import NoKernelError, SchemaError
from opdock.fused import _cache, _language, _machine
from opdock.fused._op_kernel import Arguments, CompiledFunction, OpKernel
from opdock.fused._signature import Parameter, Signature, Variable

Gradient: TypeAlias = Callable[[Any, Any, Any], Mapping[str, Any]]

_PYTHON_DTYPES = {bool: "bool", float: "float32"}

_log = logging.getLogger("opdock")
_loading = threading.RLock()


def _reset_lock() -> None:
    global _loading
    _loading = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)


class Function:
    """A compiled function. Call it with its inputs by keyword, eagerly or while tracing.

    It returns a named tuple of its outputs. It is compiled, or read from the cache, on first use.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        functools.update_wrapper(self, function)
        unconverted(self)
        self._function, self._name = _language.jit(function), function.__name__
        self._signature = Signature.of(function)
        self._inputs = {each.name: each for each in self._signature.inputs}
        outputs = [each.name for each in self._signature.outputs]
        self._result: Any = namedtuple("Outputs", outputs)  # type: ignore[misc]
        self._arguments: Any = namedtuple("Inputs", self._inputs)  # type: ignore[misc]
        self._gradient: Gradient | None = None
        self._compute = 0
        self._op: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"<fused kernel {self._name}({', '.join(self._inputs)})>"

    def unavailable(self) -> str | None:
        """Say why this cannot run in this process, or return None if it can."""
        return _machine.unavailable(variables=bool(self._signature.variables))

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
        function = CompiledFunction(self._signature, self._run, self._loaded_address)
        return OpKernel(function, op, arguments)

    def load(self) -> None:
        """Compile this now if need be, and register its op, which a saved graph may hold."""
        with _loading:
            if self._op:
                return
            if reason := self.unavailable():
                raise NoKernelError(f"{self._name}: the fused kernel is unavailable: {reason}")
            from opdock.fused import _registration
            from opdock.fused._native import linker

            linker.define_symbols()
            self._compute = linker.link(*self._machine_code(linker.target()))
            _machine.use_intra_op_threads()
            self._op = _registration.register(
                self._name, self._signature, self._compute, self._differentiate
            )

    def __call__(self, /, **arguments: Any) -> Any:
        return self._result._make(self._run(arguments)[0])

    def _run(self, arguments: Mapping[str, Any]) -> tuple[Sequence[Any], Any]:
        """The outputs, and what the raw op returned: with no outputs, its operation or None."""
        import tensorflow as tf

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
        if self._op is None:
            self.load()
        assert self._op
        returned = self._op(**{f"input_{i}": each for i, each in enumerate(tensors.values())})
        count = len(self._result._fields)
        outputs = [returned] if count == 1 else returned if count else []
        if not is_eager:
            _set_static_shapes(self._signature, tensors, outputs)
        return outputs, returned

    def _loaded_address(self) -> int:
        self.load()
        return self._compute

    def _differentiate(self, op: Any, *upstream: Any) -> list[Any]:
        import tensorflow as tf

        if self._gradient is None:
            raise LookupError(f"the fused kernel {self._name} has no gradient")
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

    def _machine_code(self, target: str) -> tuple[str, bytes]:
        path = _cache.path_of(self._function, target, repr(self._signature))
        if cached := _cache.read(path):
            return cached
        from opdock.fused._native import compiler

        _log.warning("opdock: compiling %s, which takes some seconds once per machine", self._name)
        compiled = compiler.compile_kernel(self._function, self._signature)
        try:
            _cache.write(path, *compiled)
        except OSError as error:
            _log.warning(
                "opdock: cannot keep the compiled kernel (%s); "
                "set OPDOCK_CACHE_DIR to a folder that can be written",
                error,
            )
        return compiled


def _is_plain(value: Any, parameter: Parameter) -> bool:
    """Whether this is a tensor, a numpy array or a Python number of the parameter's dtype."""
    import tensorflow as tf

    if isinstance(parameter.declared, Variable):
        return False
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


def _set_static_shapes(signature: Signature, tensors: Mapping[str, Any], outputs: Any) -> None:
    """Give the outputs of a new node all sizes that follow from what is known of its inputs."""
    import tensorflow as tf

    known: dict[str, Any] = {}
    for each in signature.inputs[len(signature.variables) :]:
        tensor = tensors[each.name]
        known[each.name] = tensor.shape
        if each.is_scalar:
            value = tf.get_static_value(tensor)
            known[each.name] = None if value is None or value.ndim else value.item()
        elif each.any_shape:
            known.setdefault(each.any_shape, tensor.shape)
        elif not each.declared.when and tensor.shape.rank == len(each.sizes):
            for name, size in zip(each.sizes, tensor.shape, strict=True):
                if known.get(name) is None:
                    known[name] = size
    known = {name: value for name, value in known.items() if value is not None}

    def evaluated(expression: str) -> Any:
        try:
            return eval(expression, {"__builtins__": {}}, known)
        except (NameError, ZeroDivisionError):
            return None

    for each, output in zip(signature.outputs, outputs, strict=True):
        is_used = evaluated(each.declared.when or "True")
        if is_used and each.any_shape:
            output.set_shape(known.get(each.any_shape))
        elif is_used:
            sizes = map(evaluated, each.sizes)
            output.set_shape([None if size is None or size < 0 else size for size in sizes])
        elif is_used is not None:
            output.set_shape([])
