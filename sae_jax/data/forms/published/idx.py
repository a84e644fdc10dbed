"""IDX files, as MNIST and its relatives are published, gzipped or not."""

import contextlib
import gzip
import re
import struct
from collections.abc import Iterator
from typing import IO, cast

import numpy as np

from sae_jax.data.examples import as_examples
from sae_jax.data.forms.contents import Contents
from sae_jax.data.forms.published.bundles import Bundle, Member
from sae_jax.data.forms.streams import read_exactly, reporting_damage
from sae_jax.data.limits import allocate, row_blocks
from sae_jax.errors import UsageError

FILE_NAMES = r"(.*?)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?"


def read(bundle: Bundle, what: object, *, labels: bool) -> Contents | None:
    """The set in `bundle`, or None if it has no IDX files."""
    # An unzipped copy is faster, and comes after its .gz in this order.
    found = [m for name in sorted(bundle, reverse=True) if (m := re.fullmatch(FILE_NAMES, name))]
    if not found:
        return None
    if len({match[1] for match in found}) > 1:
        raise UsageError(f"{what} holds several IDX sets. Put the files of one in its own folder.")
    files = {(match[2].replace("test", "t10k"), match[3]): bundle[match[0]] for match in found}
    splits = sorted({split for split, _ in files} | ({"train"} if labels else set()), reverse=True)

    def read_joined(kind: str, rank: int) -> tuple[np.ndarray, list[int]]:
        if missing := [split for split in splits if (split, kind) not in files]:
            raise UsageError(f"{what} lacks {missing[0]}-{kind}-idx{rank}-ubyte. Add that file.")
        shapes = []
        for split in splits:
            with _open(files[split, kind], rank) as (_, shape):
                shapes.append(shape)
        if len({shape[1:] for shape in shapes}) > 1:
            raise UsageError(f"The training and test images of {what} differ in size: {shapes}.")
        counts = [shape[0] for shape in shapes]
        joined = allocate((sum(counts), *shapes[0][1:]), np.uint8, what)
        for split, part in zip(splits, np.split(joined, counts[:-1]), strict=True):
            with _open(files[split, kind], rank) as (stream, _):
                for block in row_blocks(part.reshape(-1)):
                    block[:] = np.frombuffer(read_exactly(stream, len(block)), np.uint8)
                if stream.read(1):  # Reaching the end also makes gzip verify its checksum.
                    raise OSError("it is longer than its header says")
        return joined, counts

    x, counts = read_joined("images", 3)
    y, label_counts = read_joined("labels", 1) if labels else (None, counts)
    if counts != label_counts:
        raise UsageError(f"{what} has {counts} images but {label_counts} labels. Use one set's.")
    return Contents(as_examples(x), y, (counts[0], 0, sum(counts[1:])), kept_order="published")


@contextlib.contextmanager
def _open(member: Member, rank: int) -> Iterator[tuple[IO[bytes], tuple[int, ...]]]:
    """The stream after its header, and the shape that the header gives."""
    with reporting_damage(member.path), member.open() as stream:
        is_zipped = stream.read(2) == b"\x1f\x8b"  # Browsers unzip a file and keep its name.
        stream.seek(0)
        stream = cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_zipped else stream
        magic = read_exactly(stream, 4)
        if magic[:3] != b"\x00\x00\x08" or magic[3] not in (rank, 4 if rank == 3 else rank):
            raise OSError("it does not start like an IDX file of that name")
        yield stream, struct.unpack(f">{magic[3]}I", read_exactly(stream, 4 * magic[3]))
