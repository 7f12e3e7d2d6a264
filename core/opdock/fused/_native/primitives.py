"""Defines functions of compiled code by the LLVM instructions that they stand for."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

INT32, INT64, BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()

Emitter = Callable[[Any, Any, Any], Any]
"""Takes numba's context, an IR builder and the arguments' values, and returns the result's."""

Definition = Callable[..., tuple[Any, Emitter] | None]
"""Takes the arguments' types. Returns the result's type and an emitter, or None to refuse them."""


def primitive(
    function: Callable[..., Any], *patterns: tuple[Any, ...]
) -> Callable[[Definition], Definition]:
    """Define what calling `function` compiles to.

    A function that numba knows already, such as an operator, needs the `patterns` of argument
    types that this definition is for.
    """

    def register(define: Definition) -> Definition:
        class Template(AbstractTemplate):  # type: ignore[misc]
            key = function
            prefer_literal = True

            def generic(self, arguments: Any, keywords: Any) -> Any:
                defined = None if keywords else define(*arguments)
                return defined[0](*arguments) if defined else None

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            defined = define(*signature.args)
            assert defined
            result = defined[1](context, builder, values)
            return context.get_dummy_value() if result is None else result

        infer_global(function, types.Function(Template))
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *pattern)(lower)
        return define

    return register


def private_primitive(define: Definition) -> Callable[..., Any]:
    """A primitive that has no declaration apart from its definition."""
    primitive(define)(define)
    return define


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of a C function or an LLVM intrinsic."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
