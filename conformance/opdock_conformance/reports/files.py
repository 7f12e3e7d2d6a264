"""Writes the files that a run was asked for. One that fails does not cost the others."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from opdock import OpdockError
from opdock.extend import resolve_destination, write_whole
from opdock_conformance.errors import UsageError
from opdock_conformance.results import Report

MAX_SCRIPT_NAME = 180


@dataclass(frozen=True)
class ReportFiles:
    json: Path | None = None
    junit: Path | None = None
    html: Path | None = None
    scripts: Path | None = None

    @property
    def uses_stdout(self) -> bool:
        """Whether a report goes to standard output, where a table would spoil it."""
        try:
            stdout = os.fstat(sys.stdout.fileno())
        except (OSError, ValueError):
            return False
        paths = [path for path in (self.json, self.junit, self.html) if path and path.exists()]
        return any(os.path.samestat(path.stat(), stdout) for path in paths)

    def write(self, report: Report) -> list[str]:
        """Try every file, and give a message for each that could not be written."""
        from opdock_conformance.reports import junit, page  # jinja2 is slow to import.

        writers: list[tuple[Path | None, Callable[[Path], None]]] = [
            (self.json, lambda path: write_whole(path, report.model_dump_json(indent=1) + "\n")),
            (self.junit, lambda path: write_whole(path, junit.render(report))),
            (self.html, lambda path: write_whole(path, page.render(report))),
            (self.scripts, partial(_write_scripts, report)),
        ]
        messages = []
        for path, write in writers:
            if path is None:
                continue
            try:
                write(path)
            except OpdockError as error:
                messages.append(str(error))
        return messages


def check_folder(path: Path) -> Path:
    """Raise unless files can be written into this folder, which may be new. Gives its real path."""
    folder = resolve_destination(path)
    nearest = next(part for part in (folder, *folder.parents) if part.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {path}: expected a folder that is writable")
    return folder


def _write_scripts(report: Report, folder: Path) -> None:
    taken: set[str] = set()
    unsupported_nodes = [result for result in report.results if result.nodes and result.unsupported]
    for result in [*report.failures, *unsupported_nodes]:
        if result.detail is None:
            continue
        name = re.sub(r"\W", "_", result.id, flags=re.ASCII)[:MAX_SCRIPT_NAME]
        if name.lower() in taken:  # Ids may differ only in punctuation or in case.
            name = f"{name}_{len(taken)}"
        taken.add(name.lower())
        write_whole(folder / f"{name}.py", result.detail.script)
