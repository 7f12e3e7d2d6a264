"""The exceptions that opdock raises."""

import difflib
from collections.abc import Iterable


class OpdockError(Exception):
    """Base of every opdock exception."""


class SchemaError(OpdockError, ValueError):
    """An attribute or input does not fit the op's declaration."""


class UnknownOpError(OpdockError, AttributeError):
    """Neither a plugin nor TensorFlow knows an op of that name."""


class NoKernelError(OpdockError):
    """No kernel serves this op with this backend and dtype."""


class UnsupportedError(NoKernelError):
    """A kernel does not support this call's dtypes, attributes or shapes. The kit skips it."""


class PlacementError(OpdockError):
    """The requested device is absent, or the call cannot run there."""


class PluginError(OpdockError):
    """A plugin is broken, or two plugins conflict."""


class NotReadyError(OpdockError):
    """A kernel changed nothing, and could succeed once another op has run."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A clause that suggests the nearest known names, or nothing if none is near."""
    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower()[:200], spellings, n=3)
    return f"; did you mean {', '.join(spellings[n] for n in nearest)}?" if nearest else ""
