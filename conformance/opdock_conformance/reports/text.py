"""Small pieces of a report's text."""

import re
from collections.abc import Iterable

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out control characters: they would drive a terminal, and XML cannot hold them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def counted(count: int, noun: str) -> str:
    """Such as `1 op` or `2 ops`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Iterable[str]) -> str:
    """The different names, in the order in which they first come."""
    return ", ".join(dict.fromkeys(names))
