"""Keeps compiled kernels on disk, under a hash of all that they were made from."""

import contextlib
import dis
import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_VERSIONED = ("builtins", "math", "numba", "numpy")
"""Modules whose functions change only with a version that is part of the key."""

_first_used: dict[FunctionType, list[Any]] = {}
"""The values that each function used when this process first looked at it."""


def folder() -> Path:
    if chosen := os.environ.get("OPDOCK_CACHE_DIR"):
        return Path(chosen)
    # Unlike Path.home(), this does not raise for a user who has no home.
    default = os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or default, "opdock")


def path_of(function: Callable[..., Any], *circumstances: str) -> Path:
    """Where a function's code is kept. A change of any function or constant it uses moves that."""
    parts = [_own_source_hash(), np.__version__, *circumstances, *_describe(function, set())]
    digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()
    return folder() / f"{function.__name__}-{digest[:32]}.kernel"


def read(path: Path) -> tuple[str, bytes] | None:
    """A symbol and the object file that defines it, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    symbol, _, object_file = content.partition(b"\0")
    return symbol.decode(), object_file


def write(path: Path, symbol: str, object_file: bytes) -> None:
    """Store a kernel. Other processes see the whole file or none."""
    content = symbol.encode() + b"\0" + object_file
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)


@functools.cache
def _own_source_hash() -> str:
    package = Path(__file__).parent
    files = [package / "_signature.py", *sorted((package / "_native").glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _describe(value: Any, seen: set[int]) -> Iterator[str]:
    """Text that changes whenever code that uses the value would compile differently."""
    value = getattr(value, "py_func", value)  # The function behind numba's own decorators.
    if isinstance(value, FunctionType) and value.__module__.partition(".")[0] not in _VERSIONED:
        yield value.__qualname__
        if id(value) not in seen:
            seen.add(id(value))
            used = list(_used_by(value))
            first_used = _first_used.setdefault(value, used)
            if list(map(id, used)) != list(map(id, first_used)):
                # numba may still hold code with the old values, which must not serve other runs.
                yield uuid.uuid4().hex
            for each in used:
                yield from _describe(each, seen)
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_names, value.co_varnames, value.co_argcount))
        yield from _describe(value.co_consts, seen)
    elif isinstance(value, tuple):
        yield repr((len(value), getattr(value, "_fields", None)))
        for member in value:
            yield from _describe(member, seen)
    elif isinstance(value, np.ndarray):
        yield repr((value.dtype, value.shape, value.tobytes()))
    elif isinstance(value, type | ModuleType | FunctionType):
        yield repr((value.__name__, getattr(value, "_fields", None)))
    else:
        yield repr(value)


def _used_by(function: FunctionType) -> Iterator[Any]:
    """A function's code and defaults, and the values that it takes from outside."""
    yield function.__code__
    yield function.__defaults__
    outside = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A cell that is still empty.
            outside[name] = cell.cell_contents
    yield from _loaded_by(function.__code__, outside)


def _loaded_by(code: CodeType, outside: dict[str, Any]) -> Iterator[Any]:
    loaded = None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loaded = outside.get(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(loaded, ModuleType):
            loaded = getattr(loaded, instruction.argval, None)
        elif instruction.opname != "EXTENDED_ARG":
            loaded = None
        if loaded is not None:
            yield loaded
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loaded_by(constant, outside)
