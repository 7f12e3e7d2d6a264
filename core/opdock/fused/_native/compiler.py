"""Compiles a kernel to an object file with numba."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import overload

from opdock.errors import PluginError
from opdock.fused import _language
from opdock.fused._native import entry, threads, vectors  # noqa: F401 (vectors defines primitives)
from opdock.fused._signature import Signature


class _DeferredLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A helper's code, left as it is until the whole kernel is optimised.

    numba would optimise and assemble a helper again for each function above it in the call chain.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _HelperPipeline(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _DeferredLibrary(self.state.targetctx.codegen(), function.__name__)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        # Without machine code there is no entry point, which numba also uses as the helper's key.
        # Any built-in method of a new object will do for that.
        key = [None].clear
        result.target_context.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


def compile_kernel(function: Callable[..., None], signature: Signature) -> tuple[str, bytes]:
    """The symbol of the kernel's compute callback, and the object file that defines it."""
    with global_compiler_lock:
        compute = entry.compute_function(function, signature)
        while _language.helpers:
            helper, is_inline = _language.helpers.pop()
            _declare(helper, helper, is_inline)
        callback = numba.cfunc(types.void(types.intp, types.intp), error_model="numpy")(compute)
        if callback._library.has_dynamic_globals:
            raise PluginError(
                f"{function.__name__}: it uses a ctypes pointer or a large global array, whose "
                "address differs in each process; pass the data as an input"
            )
        return callback.native_name, callback._library._get_compiled_object()


def _declare(name: Callable[..., Any], body: Callable[..., Any], is_inline: bool = False) -> None:
    """Tell numba that calls of `name` run `body`."""
    options = {
        "pipeline_class": _HelperPipeline,
        "error_model": "numpy",  # Dividing by zero gives infinity, and needs no check in a loop.
        "forceinline": is_inline,
        "no_cfunc_wrapper": True,
    }
    overload(name, jit_options=options, strict=False)(lambda *types, **named: body)


_declare(_language.parallel, threads.parallel)
