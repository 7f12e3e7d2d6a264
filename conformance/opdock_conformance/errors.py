"""The error for a run that cannot start. The command exits with 2."""

from opdock import OpdockError


class UsageError(OpdockError):
    """The kit could not run as asked."""
