"""A publisher's folder or archive, recognised by the names of its files."""

import re
from pathlib import Path

from sae_jax.data import cifar, idx
from sae_jax.data.bundles import Bundle, file_member, open_bundle
from sae_jax.data.contents import Contents, Request
from sae_jax.errors import UsageError

NAMED_SETS = ("mnist", "fashion_mnist", "cifar10", "cifar100")
_FILE_NAMES = re.compile(f"{cifar.FILE_NAMES}|{idx.FILE_NAMES}")


def read(path: Path, request: Request) -> Contents | None:
    """The set at `path`, or None if no publisher's files are there."""
    with open_bundle(path, _FILE_NAMES) as bundle:
        return _read_bundle(bundle, path, request)


def read_downloads(files: dict[str, Path], name: str, request: Request) -> Contents:
    """A set from its one archive or its several files, given by their published names."""
    if len(files) == 1:
        contents = read(next(iter(files.values())), request)
    else:
        bundle = {filename: file_member(path) for filename, path in files.items()}
        contents = _read_bundle(bundle, name, request)
    if contents is None:
        raise UsageError(f"tfds lists unfamiliar files for {name}. Pass a copy with --data=PATH.")
    return contents


def is_one_file_of_a_set(path: Path) -> bool:
    return _FILE_NAMES.fullmatch(path.name) is not None


def _read_bundle(bundle: Bundle, what: object, request: Request) -> Contents | None:
    return cifar.read(bundle, what) or idx.read(bundle, what, labels=request.purpose == "labelled")
