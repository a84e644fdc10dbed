"""Shortcuts that are safe only in a process that runs one command and nothing else."""

import contextlib
import gc
from collections.abc import Iterator

is_ours = False


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector need never look at them."""
    if is_ours:
        gc.disable()
    try:
        yield
    finally:
        if is_ours:
            gc.freeze()
            gc.enable()
