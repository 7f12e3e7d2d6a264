"""Tells a runtime's refusal from its failure, and shortens its message."""

import re

from opdock import UnsupportedError

MAX_MESSAGE = 400
_SAYS_UNSUPPORTED = re.compile(
    r"unsupported|not (\w+ )?(support|implement)|n't support|only (\w+ )?support|supports? only"
    r"|unimplemented|not_implemented|compile-time constant",
    re.IGNORECASE,
)


def is_refusal(message: str) -> bool:
    """Whether an error at run time says that the runtime lacks something. Others are failures."""
    return bool(_SAYS_UNSUPPORTED.search(message))


def unsupported(op: str, runtime: str, message: str) -> UnsupportedError:
    """Make the error for a refused call, with the runtime's message on one line."""
    return UnsupportedError(f"{op} on {runtime}: {' '.join(message.split())[:MAX_MESSAGE]}")
