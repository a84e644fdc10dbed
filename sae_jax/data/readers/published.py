"""CIFAR's binary batches and MNIST's IDX files, from a publisher's folder or archive."""

import gzip
import io
import math
import re
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sae_jax.data.arrays import as_examples
from sae_jax.data.limits import check_size, read_exactly, reporting_damage
from sae_jax.data.readers.raw_view import RawView, ReadRequest, splits_from_sizes
from sae_jax.errors import UsageError

NAMED_SETS = ("mnist", "fashion_mnist", "cifar10", "cifar100")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_IDX = r"(?!\.)(.*?)(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(?:\.gz)?"
_BATCH = r"(data_batch_\d|test_batch|train|test)(\.bin)?"
FILE_NAMES = re.compile(rf"{_IDX}|{_BATCH}|meta|batches\.meta\.txt|fine_label_names\.txt")
_CIFAR10_BATCHES = (*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin")
_CIFAR100_BATCHES = ("train.bin", "test.bin")
_PIXELS = 3 * 32 * 32

File = Path | bytes
"""A file on disk, or the content of one in an archive, which is never extracted to disk."""


def read(path: Path, request: ReadRequest) -> RawView | None:
    """The set nearest the root of `path`, or None if no publisher's files are there."""
    found = dict(_find_files(path))
    depth = min((len(name.parts) for name in found), default=0)
    nearest = [name for name in found if len(name.parts) == depth]
    if len(folders := sorted({name.parent.name for name in nearest})) > 1:
        raise UsageError(f"{path} holds several data sets, {folders}. Pass the folder of one.")
    return read_files({name.name: found.pop(name) for name in nearest}, str(path), request)


def read_files(files: dict[str, File], what: str, request: ReadRequest) -> RawView | None:
    """Takes each file out of `files` as it is read, so that an archive is not held twice."""
    if files.keys() & _CIFAR10_BATCHES:
        return _read_cifar(files, _CIFAR10_BATCHES, "batches.meta.txt", 10, what)
    if files.keys() & _CIFAR100_BATCHES:
        return _read_cifar(files, _CIFAR100_BATCHES, "fine_label_names.txt", 100, what)
    if "data_batch_1" in files or files.keys() >= {"train", "meta"}:
        raise UsageError(
            f"{what} is CIFAR's pickled Python edition, and loading a pickle can run any code. Use "
            f"cifar-{100 if 'meta' in files else 10}-binary.tar.gz from the same page."
        )
    return _read_idx(files, what, request)


def _find_files(path: Path) -> Iterator[tuple[Path, File]]:
    if path.is_dir():
        files = (*path.glob("*"), *path.glob("[!.]*/*"))
        yield from ((p, p) for p in files if FILE_NAMES.fullmatch(p.name) and p.is_file())
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            check_size(sum(info.file_size for info in archive.infolist()), path)
            for name in archive.namelist():
                if FILE_NAMES.fullmatch(name.rpartition("/")[2]):
                    yield Path(name), archive.read(name)
    else:
        with tarfile.open(path) as tar:
            for info in tar:
                check_size(info.offset + info.size, path)  # Reaching the next one unpacks this one.
                is_wanted = info.isfile() and FILE_NAMES.fullmatch(Path(info.name).name)
                if is_wanted and (file := tar.extractfile(info)):
                    yield Path(info.name), file.read()


def _open(file: File) -> io.BufferedIOBase:
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file)


def _read_cifar(
    files: dict[str, File], batches: tuple[str, ...], names_file: str, classes: int, what: str
) -> RawView:
    if missing := [name for name in batches if name not in files]:
        raise UsageError(f"{what} lacks {', '.join(missing)}. Unpack or download it again.")
    record = _PIXELS + (1 if classes == 10 else 2)  # CIFAR-100's fine label follows a coarse one.
    pixels, labels, names = bytearray(), list[int](), None
    for name in batches:
        with reporting_damage(f"{name} in {what}"), _open(files.pop(name)) as stream:
            start = len(labels)
            while (block := stream.read(256 * record)) and not len(block) % record:
                records = np.frombuffer(block, np.uint8).reshape(-1, record)
                planes = np.split(records[:, -_PIXELS:], 3, axis=1)
                pixels += np.stack(planes, axis=-1).data
                labels += records[:, -_PIXELS - 1].tolist()
                check_size(len(pixels), what)
            if block or len(labels) == start or max(labels) >= classes:
                raise EOFError(f"it is not whole {record:,}-byte images of {classes} classes")
    if names_file in files:
        with reporting_damage(f"{names_file} in {what}"), _open(files[names_file]) as stream:
            if len(names := tuple(stream.read().decode(errors="replace").split())) < classes:
                raise EOFError("it has too few names")
    x = np.frombuffer(pixels, np.uint8).reshape(-1, 32, 32, 3)
    splits = splits_from_sizes(start, 0, len(x) - start)
    return RawView(x, np.array(labels), splits, class_names=names, kept_order="published")


def _read_idx(files: dict[str, File], what: str, request: ReadRequest) -> RawView | None:
    # An unzipped copy is faster, and comes after its .gz in this order.
    found = [match for name in sorted(files, reverse=True) if (match := re.fullmatch(_IDX, name))]
    if not found:
        return None
    if len({match[1] for match in found}) > 1:
        raise UsageError(f"{what} holds several IDX sets. Put the files of one in its own folder.")
    names = {(match[2].replace("test", "t10k"), match[3]): match[0] for match in found}
    needs_labels = request.purpose == "labelled"
    splits = {split for split, _ in names} | ({"train"} if needs_labels else set())

    def read_joined(kind: str, rank: int) -> tuple[np.ndarray, list[int]]:
        data, shapes = bytearray(), []
        for split in sorted(splits, reverse=True):
            if (name := names.get((split, kind))) is None:
                raise UsageError(f"{what} lacks {split}-{kind}-idx{rank}-ubyte. Add that file.")
            with reporting_damage(f"{name} in {what}"), _open(files.pop(name)) as stream:
                shapes.append(_append_idx(stream, data, rank, what))
        if shapes[0][1:] != shapes[-1][1:]:
            raise UsageError(f"The training and test images of {what} differ in size: {shapes}.")
        return np.frombuffer(data, np.uint8).reshape(-1, *shapes[0][1:]), [s[0] for s in shapes]

    x, counts = read_joined("images", 3)
    y, label_counts = read_joined("labels", 1) if needs_labels else (None, counts)
    if counts != label_counts:
        raise UsageError(f"{what} has {counts} images but {label_counts} labels. Use one set's.")
    given = splits_from_sizes(counts[0], 0, sum(counts[1:]))
    return RawView(as_examples(x), y, given, kept_order="published")


def _append_idx(stream: io.BufferedIOBase, data: bytearray, rank: int, what: str) -> list[int]:
    """Adds the file's values to `data`, and returns their shape. Images may have channels too."""
    is_zipped = stream.read(2) == b"\x1f\x8b"  # Browsers unzip a file and keep its name.
    stream.seek(0)
    stream = gzip.GzipFile(fileobj=stream) if is_zipped else stream
    kind, axes = struct.unpack("3sB", read_exactly(stream, 4))
    shape = np.frombuffer(read_exactly(stream, 4 * axes), ">u4").tolist()
    if kind != b"\x00\x00\x08" or axes not in ((3, 4) if rank == 3 else (1,)) or 0 in shape[1:]:
        raise OSError("it does not start like an IDX file of that name")
    check_size(end := len(data) + math.prod(shape), what)
    while len(data) < end:
        data += read_exactly(stream, min(2**20, end - len(data)))
    if stream.read(1):  # Reaching the end also makes gzip verify its checksum.
        raise OSError("it is longer than its header says")
    return shape
