"""Finds what a run was asked to test and did not."""

import collections
from collections.abc import Sequence

from opdock_conformance.results import Result, Selection, grouped


def gaps(results: Sequence[Result], selection: Selection | None, is_whole: bool) -> list[str]:
    """A sentence for each. A device or a runtime that lacks only some ops has none."""
    selection = selection or Selection()
    if not _is_tested(results):
        where = f" on {selection.device}" if selection.device else ""
        return [f"nothing was tested{where if is_whole else ' in this shard'}: {_why(results)}"]
    if not is_whole:  # Another shard may test what this one does not.
        return []

    asked = {f"--kernel {n}": [r for r in results if r.kernel == n] for n in selection.kernel}
    asked |= {f"--plugin {n}": [r for r in results if r.plugin == n] for n in selection.plugin}
    claims = set(selection.claims)
    for name, own in grouped(results, lambda r: f"{r.op}/{r.kernel}/{r.backend}").items():
        if name in claims and any(result.unsupported for result in own):
            asked[name] = own
    return [
        f"nothing was tested of {name}: {_why(own)}"
        for name, own in asked.items()
        if own and not _is_tested(own)
    ]


def _is_tested(results: Sequence[Result]) -> bool:
    return any(result.tested_the_kernel for result in results)


def _why(results: Sequence[Result]) -> str:
    present = [result for result in results if not result.is_on_absent_backend] or results
    skips = (r.message.partition("\n")[0] for r in present if r.status == "skipped")
    for reason, _ in collections.Counter(skips).most_common(1):
        return f"its checks were skipped ({reason})"
    return "only opdock's own validation ran" if results else "no check is selected"
