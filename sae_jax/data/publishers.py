"""A publisher's folder or archive, recognised by the names of its files."""

import re
from pathlib import Path

from sae_jax.data import cifar, idx
from sae_jax.data.bundles import open_bundle
from sae_jax.data.contents import Contents, Request

FILE_NAMES = re.compile(f"{cifar.FILE_NAMES}|{idx.FILE_NAMES}")


def read(path: Path, request: Request) -> Contents | None:
    """The set at `path`, or None if no publisher's files are there."""
    with open_bundle(path, FILE_NAMES) as bundle:
        labels = request.purpose == "labelled"
        return cifar.read(bundle, path) or idx.read(bundle, path, labels=labels)
