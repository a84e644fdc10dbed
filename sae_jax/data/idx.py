"""IDX files, as MNIST and its relatives are published, gzipped or not."""

import contextlib
import gzip
import re
import struct
from collections.abc import Iterator
from typing import IO, cast

import numpy as np

from sae_jax.data.bundles import Bundle, Member
from sae_jax.data.contents import Contents
from sae_jax.data.examples import as_examples
from sae_jax.data.limits import allocate
from sae_jax.data.streams import fill, read_exactly, reporting_damage
from sae_jax.errors import UsageError

FILE_NAMES = r"(.*?)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?"
_GZIP_MAGIC = b"\x1f\x8b"
_BYTES_MAGIC = b"\x00\x00\x08"


def read(bundle: Bundle, what: object, *, labels: bool) -> Contents | None:
    """The set in `bundle`, or None if it has no IDX files."""
    files: dict[tuple[str, str], Member] = {}
    prefixes = set()
    for name in sorted(bundle):  # An unzipped copy sorts before its .gz, and is faster.
        if match := re.fullmatch(FILE_NAMES, name):
            prefix, split, kind = match.groups()
            prefixes.add(prefix)
            files.setdefault(("train" if split == "train" else "t10k", kind), bundle[name])
    if not files:
        return None
    if len(prefixes) > 1:
        raise UsageError(f"{what} holds several IDX sets. Put the files of one in its own folder.")

    splits = [split for split in ("train", "t10k") if any(key[0] == split for key in files)]
    for split in ["train", *splits] if labels else splits:
        for kind, rank in [("images", 3), ("labels", 1)][: 1 + labels]:
            if (split, kind) not in files:
                raise UsageError(f"{what} lacks {split}-{kind}-idx{rank}-ubyte. Add that file.")

    x, counts = _read_joined([files[split, "images"] for split in splits], (3, 4), what)
    y = None
    if labels:
        y, label_counts = _read_joined([files[split, "labels"] for split in splits], (1,), what)
        if counts != label_counts:
            raise UsageError(
                f"{what} has {counts} images but {label_counts} labels. "
                "Use image and label files of the same set."
            )
    return Contents(as_examples(x), y, test_size=sum(counts[1:]), kept_order="published")


def _read_joined(
    members: list[Member], ranks: tuple[int, ...], what: object
) -> tuple[np.ndarray, list[int]]:
    """The files' arrays end to end, and the length of each."""
    shapes = []
    for member in members:
        with _open(member) as stream:
            shapes.append(_read_shape(stream, member, ranks))
    if len({shape[1:] for shape in shapes}) > 1:
        raise UsageError(f"The training and test images of {what} differ in size: {shapes}.")
    counts = [shape[0] for shape in shapes]
    joined = allocate((sum(counts), *shapes[0][1:]), np.uint8, what)
    for member, part in zip(members, np.split(joined, np.cumsum(counts)[:-1]), strict=True):
        with _open(member) as stream:
            _read_shape(stream, member, ranks)
            fill(part, stream)
            if stream.read(1):  # Reaching the end also makes gzip verify its checksum.
                raise OSError("it is longer than its header says")
    return joined, counts


@contextlib.contextmanager
def _open(member: Member) -> Iterator[IO[bytes]]:
    with reporting_damage(member.path), member.open() as stream:
        is_zipped = stream.read(2) == _GZIP_MAGIC  # Browsers unzip a file and keep its name.
        stream.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_zipped else stream


def _read_shape(stream: IO[bytes], member: Member, ranks: tuple[int, ...]) -> tuple[int, ...]:
    magic = read_exactly(stream, 4)
    if magic[:3] != _BYTES_MAGIC or magic[3] not in ranks:
        raise UsageError(
            f"{member.path} does not start like an IDX file of that name. Download it again."
        )
    return struct.unpack(f">{magic[3]}I", read_exactly(stream, 4 * magic[3]))
