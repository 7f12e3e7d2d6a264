"""Raw memory, for the code that talks to C libraries. Addresses are plain integers."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opdock.fused import _language
from opdock.fused._native.primitives import INT32, INT64, call, primitive, private_primitive

_HUGE_PAGE = 1 << 21
_MADV_HUGEPAGE = 14

ADDRESS, C_INT, VOID = types.intp, types.int32, types.void


def c_function(name: str, result: Any, *arguments: Any) -> Any:
    """A C function that is linked by its name, so that code which calls it can be cached."""
    return types.ExternalFunction(name, result(*arguments))


calloc = c_function("calloc", ADDRESS, types.intp, types.intp)
free = c_function("free", VOID, ADDRESS)


@private_primitive
def on_stack(value: Any) -> Any:
    """The address of a copy of a number or a tuple, which lasts until the function returns."""

    def emit(context: Any, builder: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), INT64)

    return ADDRESS, emit


@private_primitive
def stack_words(count: Any) -> Any:
    """The address of a constant number of zeroed words, which last until the function returns."""

    def emit(context: Any, builder: Any, values: Any) -> Any:
        zeros = ir.ArrayType(INT64, count.literal_value)(None)
        return builder.ptrtoint(cgutils.alloca_once_value(builder, zeros), INT64)

    return (ADDRESS, emit) if isinstance(count, types.IntegerLiteral) else None


@private_primitive
def read_word(address: Any, index: Any) -> Any:
    """An element of the array of 64-bit words at an address."""
    return types.int64, lambda context, builder, values: builder.load(_word(builder, *values))


@private_primitive
def write_word(address: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, values: Any) -> None:
        builder.store(values[2], _word(builder, *values[:2]))

    return types.none, emit


@private_primitive
def take_ticket(address: Any) -> Any:
    """Add 1 to a word that threads share, and return what it was."""

    def emit(context: Any, builder: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", _word(builder, values[0], INT64(0)), INT64(1), "acq_rel")

    return types.int64, emit


@primitive(_language.prefer_huge_pages)
def _prefer_huge_pages(address: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, values: Any) -> None:
        if sys.platform != "linux":
            return
        with builder.if_then(builder.icmp_signed(">=", values[1], INT64(2 * _HUGE_PAGE))):
            whole_pages = INT64(-_HUGE_PAGE)
            start = builder.and_(builder.add(values[0], INT64(_HUGE_PAGE - 1)), whole_pages)
            stop = builder.and_(builder.add(*values), whole_pages)
            call(builder, "madvise", INT32, start, builder.sub(stop, start), INT32(_MADV_HUGEPAGE))

    return types.none, emit


def _word(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, INT64.as_pointer()), [index])
