"""One file, or a folder of shards, as a single run of numbered rows."""

import contextlib
import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors

from sae_jax.errors import UsageError
from sae_jax.streaming.extents import Spill
from sae_jax.streaming.formats import FORMATS, Column, Shard
from sae_jax.streaming.rows import Matrix, Numbers

_PIECE_VALUES = 2**22
_NAMING_COLUMNS = ("text", "id", "ids")
_SPLIT_FOLDERS = {
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
_READ_ERRORS = (
    OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, pa.ArrowException,
    safetensors.SafetensorError,
)  # fmt: skip


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while reading `path` into a message that names it."""
    try:
        yield
    except UsageError:
        raise
    except _READ_ERRORS as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise UsageError(
            f"Cannot use {path}: {reason}. Repair or remove it, and run the same command again."
        ) from None


def shard_files(path: Path) -> list[Path]:
    """The file itself, or the shards at any depth of a folder; hidden ones are left out."""
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [
        file
        for file in found
        if file.suffix.lower() in FORMATS
        and not file.is_dir()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]


def _by_part(starts: Numbers, numbers: Numbers) -> Iterator[tuple[int, Numbers, Numbers]]:
    """For each part that holds some of `numbers`: its index, their places, and their rows in it."""
    order = np.argsort(numbers, kind="stable")
    edges = np.searchsorted(numbers[order], starts)
    for part in np.flatnonzero(np.diff(edges)).tolist():
        places = order[edges[part] : edges[part + 1]]
        yield part, places, numbers[places] - starts[part]


def _first_not_finite(rows: Matrix) -> int | None:
    # Comparing bits is many times faster than `np.isfinite` on 16-bit floats.
    bits = np.dtype(f"u{rows.itemsize}")
    sizes = rows.view(bits) & (np.iinfo(bits).max >> 1)
    bad = sizes.max(axis=1) >= np.array(np.inf, rows.dtype).view(bits)
    return int(bad.argmax()) if bad.any() else None


class ShardRows:
    """The rows of `files`, in order. `column` picks an array or column where a file has several."""

    def __init__(
        self, files: Sequence[Path], column: str | None = None, id_column: str | None = None
    ) -> None:
        spill, self._id_column = Spill(), id_column
        self._root = os.path.commonpath([file.parent for file in files])
        self.shards: list[Shard] = []
        for path in files:
            with blaming(path):
                found = FORMATS[path.suffix.lower()](path, column, spill)
            top, *below = path.relative_to(self._root).parts
            if below and (split := _SPLIT_FOLDERS.get(top.lower())):
                found = [shard._replace(split=split) for shard in found]
            self.shards += [shard for shard in found if shard.rows]
        self._extents = [(s.path, extent) for s in self.shards for extent in s.extents]
        if not self._extents or not self._extents[0][1].width:
            raise UsageError(f"There are no rows of numbers in {files[0]}.")
        self.width = self._extents[0][1].width
        for path, extent in self._extents:
            if extent.width != self.width:
                raise UsageError(
                    f"{path} has rows of {extent.width:,} values, but {self.shards[0].path} has "
                    f"rows of {self.width:,}. Keep the shards of one data set in one folder."
                )
        kinds = {extent.dtype.newbyteorder("=") for _, extent in self._extents}
        self.dtype = kinds.pop() if len(kinds) == 1 else np.dtype(np.float32)
        self._extent_starts = np.cumsum([0, *(extent.rows for _, extent in self._extents)])
        self.starts = np.cumsum([0, *(shard.rows for shard in self.shards)])
        if id_column:
            for shard in self.shards:
                self._require(shard, id_column)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, numbers: Numbers) -> Matrix:
        rows = np.empty((len(numbers), self.width), self.dtype)
        for part, places, within in _by_part(self._extent_starts, numbers):
            path, extent = self._extents[part]
            with blaming(path):
                rows[places] = extent.take(within)
        return rows

    def names(self, numbers: Numbers) -> list[str]:
        """Each row's id or text, or else its place."""
        return self._labels(numbers, [self._id_column] if self._id_column else _NAMING_COLUMNS)

    def places(self, numbers: Numbers) -> list[str]:
        """Each row's file and its index there."""
        return self._labels(numbers, ())

    def _labels(self, numbers: Numbers, columns: Sequence[str]) -> list[str]:
        names = np.empty(len(numbers), object)
        for part, places, within in _by_part(self.starts, numbers):
            shard = self.shards[part]
            records, positions = np.divmod(within, shard.rows // shard.records)
            if name := next((name for name in columns if name in shard.columns), None):
                labels = [str(label) for label in self.column(shard, name)[records]]
            else:
                file = shard.path.relative_to(self._root).as_posix()
                labels = [f"{file}[{record}]" for record in records]
            if shard.rows > shard.records:
                labels = [f"{label}[{at}]" for label, at in zip(labels, positions, strict=True)]
            names[places] = labels
        return list(names)

    def _require(self, shard: Shard, name: str) -> None:
        if name not in shard.columns:
            others = ", ".join(shard.columns) or "none"
            raise UsageError(f"{shard.path} has no column {name!r}. Its others are: {others}.")

    def column(self, shard: Shard, name: str) -> Column:
        self._require(shard, name)
        with blaming(shard.path):
            return shard.columns[name]()

    def fingerprint(self) -> str:
        """Read every row once, so that a bad shard is named before any time goes on training."""
        digest, step = hashlib.sha256(), max(1, _PIECE_VALUES // self.width)
        for shard, start in zip(self.shards, self.starts, strict=False):
            digest.update(repr((shard.split, shard.records, self.width, self.dtype)).encode())
            for first in range(0, shard.rows, step):
                rows = self.take(start + np.arange(first, min(first + step, shard.rows)))
                with blaming(shard.path):
                    if (bad := _first_not_finite(rows)) is not None:
                        raise ValueError(f"row {first + bad:,} holds NaN or infinity")
                digest.update(rows.view(np.uint8).data)
        return digest.hexdigest()
