"""The error that a user can fix, and how a message shows a setting or a user's text."""

import contextlib
import contextvars
import re
from collections.abc import Iterator

_PREFIX = contextvars.ContextVar("prefix", default="")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(ValueError):
    """Bad settings or data. The message names the cause and the fix."""


def flag(name: str) -> str:
    """A setting as the user writes it: `--rho` on the command line, `rho` in Python."""
    return _PREFIX.get() + name


def printable(text: str) -> str:
    """A user's text with its control codes spelt out, so that no terminal obeys them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    token = _PREFIX.set("--")
    try:
        yield
    finally:
        _PREFIX.reset(token)
