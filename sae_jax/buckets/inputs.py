"""What a job only reads from a bucket, kept on this machine for the next command."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from sae_jax.buckets.addresses import Address, locate
from sae_jax.buckets.copies import TRANSFERS, Copy
from sae_jax.errors import UsageError
from sae_jax.host.resources import cache_folder

_RECORDS = 20
"""How often a download notes its progress, which is where a stopped job takes it up."""


def local_input(place: str | os.PathLike[str]) -> Path:
    """A local path as it is, and for an address a current copy."""
    if isinstance(found := locate(place), Path):
        return found
    path = local_copy(found, [""])
    if not path.exists():
        raise UsageError(f"There is no file or folder at {found}.")
    return path


def local_copy(address: Address, parts: Sequence[str], *, top_files: bool = False) -> Path:
    """A copy of these files and folders of `address`. Only what has changed is downloaded."""
    home = cache_folder() / "buckets" / hashlib.sha256(os.fsencode(address)).hexdigest()[:16]
    # The last name is kept, since a reader is chosen by the suffix.
    root = home / "copy" / Path(address.key).name

    def is_asked(name: str) -> bool:
        return any(map(Path(name).is_relative_to, parts)) or (top_files and "/" not in name)

    try:
        copy = Copy(address, root)
        copy.listed = copy.files_in("", deep=False) if top_files else {}
        for part in parts:
            copy.listed |= copy.look_at(part)
        with filelock.FileLock(home / "lock"):
            _update(copy, home, is_asked)
    except OSError as error:
        raise UsageError(f"{error}.") from None
    return root


def _update(copy: Copy, home: Path, is_asked: Callable[[str], bool]) -> None:
    record, scratch = home / "versions.json", home / "versions.partial"
    copy.held = json.loads(record.read_bytes()) if record.exists() else {}
    for name in [name for name in copy.held if name not in copy.listed and is_asked(name)]:
        copy.forget(name)
        with contextlib.suppress(OSError):  # An emptied folder could pass for a class.
            os.removedirs((copy.root / name).parent)
    names = copy.outdated(copy.listed)
    _check_room(copy.address, sum(copy.listed[name].size for name in names), home)
    step = max(TRANSFERS, len(names) // _RECORDS)
    for start in range(0, len(names), step):
        copy.fetch(names[start : start + step])
        scratch.write_text(json.dumps(copy.held))
        scratch.replace(record)


def _check_room(address: Address, needed: int, home: Path) -> None:
    if needed > (free := shutil.disk_usage(home).free):
        raise UsageError(
            f"A copy of {address} needs {needed / 1e9:,.1f} GB, and {cache_folder()} has "
            f"{free / 1e9:,.1f} GB free. Set XDG_CACHE_HOME to a larger disk, or mount the bucket "
            "and give that path."
        )
