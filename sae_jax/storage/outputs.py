"""Write an output file without ever replacing one that the user made or edited."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from sae_jax.errors import UsageError
from sae_jax.host.resources import cache_folder
from sae_jax.storage import files


def _receipt(path: Path) -> Path:
    """Where the digest of what was last written to `path` is kept. A CSV has no room for a mark."""
    return cache_folder() / "written" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_foreign(path: Path) -> None:
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    receipt = _receipt(path)
    if not (path.is_file() and receipt.is_file() and receipt.read_text() == _digest(path)):
        raise UsageError(f"{path} exists and holds other data. Name another file, or delete it.")


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path`, which a later command may then replace."""
    with files.atomic(path) as scratch:
        yield scratch
        refuse_foreign(path)
    # With no writable cache, the file merely counts as the user's.
    with contextlib.suppress(OSError):
        files.write_text(_receipt(path), _digest(path))
