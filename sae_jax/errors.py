"""The error that a user can fix, and how a message shows a setting or a user's text."""

import contextlib
import contextvars
import re

_PREFIX = contextvars.ContextVar("prefix", default="")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(ValueError):
    """The settings, the data or the output folder cannot be used as they are.

    The message names the cause and the fix. The command line prints it and exits with status 2.
    """


def flag(name: str) -> str:
    """A setting as the user writes it: `--rho` on the command line, `rho` in Python."""
    return _PREFIX.get() + name


def printable(text: str) -> str:
    """Escape the control codes in a user's text, so that no terminal obeys them."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def naming_flags() -> contextlib.AbstractContextManager[object]:
    """For a `with` block in which messages show settings as command-line flags."""
    return _PREFIX.set("--")
