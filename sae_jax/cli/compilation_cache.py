"""Keep compiled programs between commands, in a folder of bounded size."""

import contextlib
import os
import platform
import re
import warnings
from pathlib import Path

import jax
import numpy as np

from sae_jax import cli
from sae_jax.kernels.compiler import Executable
from sae_jax.resources import cache_folder, cores, trim_cache
from sae_jax.settings import Registry
from sae_jax.settings.provenance import package_digest
from sae_jax.studies.runner import versions

_MOST_BYTES = 2**30
_CACHE_ERROR = "Error (reading|writing) persistent compilation cache"
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable() -> None:
    """Turn JAX's cache on. A folder named in `JAX_COMPILATION_CACHE_DIR` is never trimmed."""
    if not (folder := os.environ.get("JAX_COMPILATION_CACHE_DIR")):
        jax.config.update("jax_compilation_cache_dir", folder := str(cache_folder()))
        # JAX's own limit takes a lock for each read, and fails on entries written without it.
        with contextlib.suppress(OSError):
            trim_cache(Path(folder).glob("*-cache"), _MOST_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _delete_unreadable_entries(Path(folder))
    if cli.owns_process:
        _keep_executables()


def _keep_executables() -> None:
    """Also cache whole executables, which spares tracing. Their key cannot cover a plug-in."""
    is_ordinary = jax.config.values["jax_enable_compilation_cache"] and not any(
        jax.config.values[name] for name in ("jax_debug_nans", "jax_disable_jit")
    )
    if not is_ordinary or any(registry.plugged for registry in Registry.every):
        return
    facts = (
        package_digest(),
        versions(),
        (platform.node(), cores(), np.show_config(mode="dicts")["SIMD Extensions"]),
        sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_"))),
    )
    with contextlib.suppress(OSError):
        (folder := cache_folder() / "programs").mkdir(0o700, parents=True, exist_ok=True)
        trim_cache(filter(Path.is_file, folder.iterdir()), _MOST_BYTES)
        Executable.cache = folder, repr(facts)


def _delete_unreadable_entries(folder: Path) -> None:
    """Delete an entry when JAX warns that it cannot read it, since JAX never overwrites one.

    The warning names only the function, so all of that function's entries are deleted.
    """
    show_others = warnings.showwarning

    def show(message: Warning | str, *details: object) -> None:
        if unreadable := _UNREADABLE.match(str(message)):
            with contextlib.suppress(OSError):
                for path in folder.glob(f"{unreadable[1]}-*-cache"):
                    path.unlink(missing_ok=True)
        # A cache that is read-only or full only means compiling again.
        elif not re.match(_CACHE_ERROR, str(message)):
            show_others(message, *details)  # type: ignore[arg-type]

    warnings.filterwarnings("always", _CACHE_ERROR)
    warnings.showwarning = show  # type: ignore[assignment]
