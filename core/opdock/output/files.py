"""Writes a file whole or not at all."""

import os
from pathlib import Path

from opdock.errors import OpdockError


def check_writable(path: Path) -> None:
    """Called before a run, so that its results are not lost to a mistyped path."""
    folder = path.resolve().parent
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OpdockError(f"cannot write {path}: expected a file in a folder that is writable")


def write_whole(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which must not be replaced.
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
