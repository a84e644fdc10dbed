"""Files that appear whole or not at all, and never replace one that the user made or edited."""

import contextlib
import csv
import hashlib
import io
import json
import os
import re
import shutil
import socket
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from sae_jax.buckets.addresses import locate
from sae_jax.errors import UsageError, printable
from sae_jax.resources import cache_folder
from sae_jax.settings import show
from sae_jax.storage.trees import Tree

_PARTIAL = ".sae-jax.partial"
_ABANDONED_SECONDS = 24 * 3600
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def local_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(found := locate(path), Path):
        raise UsageError(f"{found} is in a bucket, and this output must be a local path.")
    return found


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """Yield a new path beside `path`, and remove whatever is there after the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.{_host_id()}{_PARTIAL}")
    try:
        yield scratch
    finally:
        _remove(scratch)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or a folder, which becomes `path` if the block succeeds."""
    with scratch_for(path) as scratch:
        yield scratch
        # A machine that loses power may otherwise keep the new name without the new bytes.
        for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        scratch.replace(path)


def _host_id() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def remove_leftovers(folder: Path) -> None:
    """Remove the scratch files of killed jobs. No other job on this machine may be using `folder`.

    Locks may not reach other machines, so their files are removed only once they are a day old.
    """
    for leftover in list(folder.rglob(f".*{_PARTIAL}")):
        with contextlib.suppress(FileNotFoundError):
            age = time.time() - leftover.stat().st_mtime
            if leftover.name.endswith(_host_id() + _PARTIAL) or age > _ABANDONED_SECONDS:
                _remove(leftover)


def is_intact(path: Path, *, thorough: bool = False) -> bool:
    """Whether a file is there and not cut short; `thorough` also verifies an .npz's checksums."""
    try:
        if path.suffix != ".npz":
            content = path.read_bytes()
            return bool(json.loads(content) if path.suffix == ".json" else content)
        with zipfile.ZipFile(path) as archive:
            return not (thorough and archive.testzip())
    except FileNotFoundError, ValueError, zipfile.BadZipFile, zlib.error, EOFError:
        return False


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def to_json(value: object) -> str:
    return json.dumps(value, indent=1) + "\n"


def read_json(path: Path) -> Tree:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def _escape_cell(value: object) -> object:
    if isinstance(value, str):
        is_formula = value.startswith(_FORMULA_STARTS) and not _PLAIN_NUMBER.fullmatch(value)
        return "'" * is_formula + printable(value)
    return show(value) if isinstance(value, list | tuple) else value


def csv_lines(rows: Iterable[Iterable[object]]) -> str:
    """Rows as CSV text, with control codes escaped and an apostrophe before any formula."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_escape_cell, row) for row in rows)
    return text.getvalue()


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    header = list(dict.fromkeys(column for row in rows for column in row))
    return csv_lines([header, *([row.get(column) for column in header] for row in rows)])


def _receipt_path(path: Path) -> Path:
    """The file in the cache that holds the digest of what this package last wrote to `path`."""
    return cache_folder() / "written" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_foreign(path: Path) -> None:
    """Raise unless `path` is missing, empty, or still as `output_file` left it."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    receipt = _receipt_path(path)
    if not (path.is_file() and receipt.is_file() and receipt.read_text() == _digest(path)):
        raise UsageError(f"{path} exists and holds other data. Name another file, or delete it.")


@contextlib.contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Like `atomic`, but it replaces only a file that an earlier call wrote."""
    with atomic(path) as scratch:
        yield scratch
        refuse_foreign(path)
    # If the receipt cannot be written, later commands only treat the file as the user's own.
    with contextlib.suppress(OSError):
        write_text(_receipt_path(path), _digest(path))
