"""What a pass over large files found, kept in the user's cache until one of them changes."""

import contextlib
import hashlib
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from sae_jax.resources import cache_folder, trim

FEWEST_BYTES = 2**28
"""Smaller files are quickly read again."""
_SETTLED_SECONDS = 2
"""Some disks keep coarse times, so a file this new could change again and keep its stamp."""
_KEPT_BYTES = 2**33


def _stamps(files: Sequence[Path]) -> list[tuple[int, int, int, str]]:
    """A tool can put a file's time of modification back, but not its time of change."""
    found = ((path.stat(), str(path.resolve())) for path in files)
    return [(about.st_size, about.st_ctime_ns, about.st_mtime_ns, name) for about, name in found]


def remembered(
    files: Sequence[Path], question: object, find: Callable[[], Sequence[np.ndarray]]
) -> Sequence[np.ndarray]:
    """`find()`, whose result follows from the content of `files` and the text of `question`."""
    stamps, now = _stamps(files), time.time()
    is_small = sum(stamp[0] for stamp in stamps) < FEWEST_BYTES
    if is_small or not stamps or now - max(stamp[1] for stamp in stamps) / 1e9 < _SETTLED_SECONDS:
        return find()
    from sae_jax.settings.provenance import package_code  # Small data needs no JAX.

    name = hashlib.sha256(repr((package_code(), question, stamps)).encode()).hexdigest()
    entry = cache_folder() / "passes" / f"{name}.npz"
    # A cache that is missing, damaged, full or read-only only means another pass.
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        with np.load(entry) as arrays:
            found = [*arrays.values()]
        os.utime(entry)
        return found
    found = [*find()]
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        trim(entry.parent.glob("*.npz"), _KEPT_BYTES - sum(array.nbytes for array in found))
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            np.savez(scratch := Path(folder, entry.name), *found)
            scratch.replace(entry)
    return found
