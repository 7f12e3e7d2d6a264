"""The one way in which commands write: a file or folder appears whole or not at all.

A path is resolved once, and that same path is then checked and written.
"""

import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from types import FrameType

from opdock.errors import OpdockError

_MOST_LINKS = 40  # Linux's own limit.
_TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class WriteError(OpdockError):
    """A path could not be written. What was there before is still there."""

    def __init__(self, path: str | PathLike[str], reason: object) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return "cannot write {}: {}".format(*self.args)


def resolve_destination(path: str | PathLike[str]) -> Path:
    """Return the absolute path, free of links and `..`, that the system would write to.

    Folders at its end may be missing. But as for the system, `..` must follow a real folder.
    """
    try:
        for part in (Path(path), *Path(path).parents):
            if part.name == ".." and not part.parent.is_dir():
                raise WriteError(path, f"`..` follows {part.parent}, which is not a folder")
        resolved = Path(os.path.realpath(path))
        nearest = _nearest_existing(resolved)
        nearest.stat()  # This raises for a loop of links.
    except (OSError, ValueError) as error:
        raise WriteError(path, error) from error
    if nearest != resolved and not nearest.is_dir():
        raise WriteError(path, f"{nearest} is not a folder")
    return resolved


def is_stream(path: str | PathLike[str]) -> bool:
    """Whether the path is a device, a FIFO, a socket or an open descriptor, as /dev/stdout is."""
    try:
        mode = Path(path).stat().st_mode
    except (OSError, ValueError):
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) or _descriptor(Path(path)) is not None


def check_writable(path: Path) -> Path:
    """Raise unless `write_whole` can write this file, and return the path to give to it.

    Call it before a long run, so that the results are not lost to a mistyped path.
    """
    if is_stream(path):
        return path
    target = resolve_destination(path)
    if target.is_dir() or not os.access(target.parent, os.W_OK):
        raise WriteError(path, "expected a file in a folder that is writable")
    return target


def write_whole(path: Path, text: str) -> None:
    """Write a text file whole or not at all. A stream, such as /dev/stdout, is written into."""
    data = text.encode("utf-8", errors="backslashreplace")
    if not is_stream(path):
        with staged(path) as draft:
            draft.write_bytes(data)
        return
    descriptor = _descriptor(path)
    try:
        sys.stdout.flush()
        # Opening a descriptor's path again would start at the top of a redirected file.
        with path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as file:
            file.write(data)
    except OSError as error:
        raise WriteError(path, error) from error


@contextmanager
def staged(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, and move that to `path` afterwards.

    If the block raises, or the process is told to end, nothing is left behind and `path` stays as
    it was. Missing folders above `path` are made. A file never replaces a folder, and nothing
    replaces a stream. Whether anything else may be replaced is for the caller to check.
    """
    if is_stream(path):
        raise WriteError(path, "it is a device or a pipe, expected a regular file or a folder")
    target = resolve_destination(path)
    try:
        # An empty folder may be a shell's own or a mount point, so it is filled and not replaced.
        is_empty_folder = target.is_dir() and not any(target.iterdir())
        # On the same file system as the target, so that a rename moves the draft.
        place = target if is_empty_folder else _nearest_existing(target.parent)
        with _scratch_folder(place) as scratch:
            (scratch / "new").mkdir()
            draft = scratch / "new" / target.name
            yield draft
            if target.is_dir() and not draft.is_dir():
                raise WriteError(path, "it is a folder, and a file never replaces a folder")
            if is_empty_folder:
                _rename_all([(entry, target / entry.name) for entry in draft.iterdir()])
            else:
                _replace(draft, target, aside=scratch / "old")
    except OSError as error:
        raise WriteError(path, error) from error


def _replace(draft: Path, target: Path, aside: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        draft.rename(target)
    elif draft.is_file():
        shutil.copymode(target, draft)
        draft.replace(target)
    else:  # No single rename replaces a folder.
        _rename_all([(target, aside), (draft, target)])


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the moves, or undo those that were made."""
    try:
        for source, target in moves:
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        raise


@contextmanager
def _scratch_folder(place: Path) -> Iterator[Path]:
    with _unwinding_on_termination():
        scratch = Path(tempfile.mkdtemp(prefix=".opdock-", dir=place))
        try:
            yield scratch
        finally:
            try:
                shutil.rmtree(scratch, ignore_errors=True)
            except BaseException:  # A signal came while it was being removed.
                shutil.rmtree(scratch, ignore_errors=True)
                raise


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Let the block clean up before SIGTERM or SIGHUP ends the process, as they would at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def unwind(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    unhandled = [number for number in _TERMINATING if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in unhandled:
            signal.signal(number, unwind)
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _nearest_existing(path: Path) -> Path:
    return next(part for part in (path, *path.parents) if os.path.lexists(part))


def _descriptor(path: Path) -> int | None:
    """The descriptor of this process that a path such as /dev/stdout stands for, if any."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None
