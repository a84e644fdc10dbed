"""The error that a user can fix."""


class UsageError(ValueError):
    """Bad settings or data. The message names the cause and the fix."""
