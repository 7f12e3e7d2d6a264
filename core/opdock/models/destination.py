"""The place that `port` writes to, which gets a whole model or stays as it was."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from opdock.contracts.model_report import ModelError


def check_destination(target: Path, sources: Sequence[Path], overwrite: bool) -> None:
    resolved = target.resolve()
    for source in (source.resolve() for source in sources):
        if resolved.is_relative_to(source) or source.is_relative_to(resolved):
            raise ModelError(
                f"{target} overlaps the source {source}, which is never changed; write elsewhere"
            )
    if not os.path.lexists(target):
        return
    if not overwrite:
        raise ModelError(f"{target} exists; to replace it, pass --overwrite (overwrite=True)")
    if target.is_dir() and any(target.iterdir()) and not any(target.glob("saved_model.pb*")):
        raise ModelError(f"{target} is a folder that holds no SavedModel, so it is not replaced")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path of the same name to write to. It becomes `target` if the block raises nothing."""
    target = Path(os.path.normpath(target.absolute()))
    # On the same file system, so that one rename moves it.
    nearest = next(folder for folder in target.parents if folder.exists())
    try:
        with tempfile.TemporaryDirectory(prefix=".opdock-", dir=nearest) as folder:
            draft = Path(folder, target.name)
            yield draft
            target.parent.mkdir(parents=True, exist_ok=True)
            _move(draft, target, aside=Path(folder, f"{target.name}.old"))
    except OSError as error:
        raise ModelError(f"{target} could not be written: {error}") from error


def _move(draft: Path, target: Path, aside: Path) -> None:
    if not os.path.lexists(target) or (draft.is_file() and target.is_file()):
        draft.replace(target)
        return
    target.rename(aside)  # No rename replaces a folder.
    try:
        draft.rename(target)
    except BaseException:
        aside.rename(target)
        raise
