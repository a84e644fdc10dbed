"""A publisher's folder or archive, recognised by the names of its files."""

import re
from pathlib import Path

from sae_jax.data.forms.contents import Contents, Request
from sae_jax.data.forms.published import cifar, idx
from sae_jax.data.forms.published.bundles import Bundle, open_bundle

NAMED_SETS = ("mnist", "fashion_mnist", "cifar10", "cifar100")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
FILE_NAMES = re.compile(rf"(?!\.)(?:{cifar.FILE_NAMES}|{idx.FILE_NAMES})")


def read(path: Path, request: Request) -> Contents | None:
    """The set at `path`, or None if no publisher's files are there."""
    with open_bundle(path, FILE_NAMES) as bundle:
        return read_bundle(bundle, path, request)


def read_bundle(bundle: Bundle, what: object, request: Request) -> Contents | None:
    return cifar.read(bundle, what) or idx.read(bundle, what, labels=request.purpose == "labelled")
