"""Rows that lie side by side in a file, so that any of them is one seek away."""

import contextlib
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np

from sae_jax.errors import UsageError
from sae_jax.streaming.rows import Matrix, Numbers, stretches


class Readable(Protocol):
    def opened(self) -> contextlib.AbstractContextManager[IO[bytes]]: ...


class Extent(NamedTuple):
    file: Readable
    offset: int
    rows: int
    width: int
    dtype: np.dtype[np.generic]

    def take(self, numbers: Numbers) -> Matrix:
        # Plain reads, since the pages of a memory map would count as this process's memory.
        rows = np.empty((len(numbers), self.width), self.dtype)
        raw = rows.view(np.uint8)
        with self.file.opened() as handle:
            for start, stop in stretches(numbers):
                handle.seek(self.offset + int(numbers[start]) * raw.shape[1])
                if handle.readinto(raw[start:stop].data) != raw[start:stop].size:  # type: ignore[attr-defined]
                    raise EOFError("it ends before its last row")
        return rows


class UnchangedFile:
    """A user's file, which must stay as it was when its rows were found."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns

    def opened(self) -> IO[bytes]:
        if self._current_stamp() != self._stamp:
            raise OSError("it has changed since this command began")
        return self._path.open("rb")


class Spill:
    """One nameless scratch file for the rows of formats that cannot be read from the middle."""

    def __init__(self) -> None:
        self._handle: IO[bytes] | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        with self._lock:
            if self._handle is None:
                self._handle = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._handle.close)
            yield self._handle

    def append(self, pieces: Iterable[bytes | memoryview]) -> int:
        """Write `pieces` at the end, and return where they start."""
        with self.opened() as handle:
            offset = handle.seek(0, 2)
            for piece in pieces:
                try:
                    handle.write(piece)
                    handle.flush()
                except OSError as error:
                    raise UsageError(
                        f"Compressed shards are unpacked in {tempfile.gettempdir()}, which failed: "
                        f"{error.strerror}. Set TMPDIR to a folder with room for them."
                    ) from None
        return offset
