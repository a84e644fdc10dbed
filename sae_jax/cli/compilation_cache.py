"""Keep compiled programs between commands, in a folder of bounded size that mends itself."""

import contextlib
import os
import re
import warnings
from pathlib import Path

import jax

from sae_jax.resources import cache_folder, trim

_MOST_BYTES = 2**30
_ANY_FAULT = "Error (reading|writing) persistent compilation cache"
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable() -> None:
    """A folder named in `JAX_COMPILATION_CACHE_DIR` is the user's, and so is its size."""
    if not (folder := os.environ.get("JAX_COMPILATION_CACHE_DIR")):
        jax.config.update("jax_compilation_cache_dir", folder := str(cache_folder()))
        # JAX's own limit takes a lock for each read, and fails on entries written without it.
        with contextlib.suppress(OSError):
            trim(Path(folder).glob("*-cache"), _MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _mend_on_warning(Path(folder))


def _mend_on_warning(folder: Path) -> None:
    """JAX never rewrites an entry, even one that a kill cut short, but it warns before compiling.

    The warning names only the function, so all of that function's programs go.
    """
    show_others = warnings.showwarning

    def show(message: Warning | str, *details: object) -> None:
        if unreadable := _UNREADABLE.match(str(message)):
            with contextlib.suppress(OSError):
                for path in folder.glob(f"{unreadable[1]}-*-cache"):
                    path.unlink(missing_ok=True)
        # A cache that is read-only or full only means compiling again.
        elif not re.match(_ANY_FAULT, str(message)):
            show_others(message, *details)  # type: ignore[arg-type]

    warnings.filterwarnings("always", _ANY_FAULT)
    warnings.showwarning = show  # type: ignore[assignment]
