"""The error that a user can fix, and how its message names a setting."""

import contextlib
import contextvars
from collections.abc import Iterator

_PREFIX = contextvars.ContextVar("prefix", default="")


class UsageError(ValueError):
    """Bad settings or data. The message names the cause and the fix."""


def flag(name: str) -> str:
    """A setting as the user writes it: `--rho` on the command line, `rho` in Python."""
    return _PREFIX.get() + name


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    token = _PREFIX.set("--")
    try:
        yield
    finally:
        _PREFIX.reset(token)
