"""What the command line sets for its whole process, and a library must not."""

import contextlib
import os
import signal
import threading
import warnings
from collections.abc import Iterator

import jax

from sae_jax.host.resources import cache_folder

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def enable_compilation_cache() -> None:
    """Keep compiled programs between commands, in `JAX_COMPILATION_CACHE_DIR` if that is set."""
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A cache that is read-only, full or cut short by a kill only means compiling again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


@contextlib.contextmanager
def stop_on_signal(stop: threading.Event) -> Iterator[list[int]]:
    """Turn the first SIGINT or SIGTERM into a request to stop; a second one ends the process."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop.set()
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, handle) for number in _STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
