"""One pass over a view's rows that checks and hashes them, and a cache for such passes."""

import contextlib
import hashlib
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sae_jax.data.lazy import Array, row_blocks, widened
from sae_jax.errors import UsageError
from sae_jax.resources import cache_folder, cores, trim_cache

_CENTRE_ROWS = 2000
_OUTLIER_DISTANCE = 5
"""In median distances from the centre. A transformer's first token is often at 30."""
_MAX_OUTLIER_SHARE, _MIN_OUTLIER_VARIANCE = 0.25, 0.2
MIN_CACHED_BYTES = 2**28
"""Smaller files are quick to read again."""
_SETTLED_SECONDS = 2
"""Some disks keep coarse times, so a file this new could change again and keep its stamp."""
_MAX_CACHE_BYTES = 2**33


def are_outliers(squares: np.ndarray) -> np.ndarray:
    """Marks the rows that are far out, given each row's squared distance from the centre."""
    median = np.median(squares) if len(squares) else 0
    return (squares > _OUTLIER_DISTANCE**2 * median) & (median > 0)


class RowStats(NamedTuple):
    """What `scan_rows` finds. Each field has one value for each row."""

    hashes: np.ndarray
    has_gap: np.ndarray
    is_blank: np.ndarray
    """Whether every value of the row is missing."""
    is_padding: np.ndarray
    squares: np.ndarray
    """The squared distance from the centre of the rows."""

    @property
    def is_outlier(self) -> np.ndarray:
        """Rows far from all the rest, if they are few and yet hold much of the variance."""
        squares = self.squares[is_real := ~(self.is_blank | self.is_padding)]
        is_far = is_real.copy()
        is_far[is_real] = are_outliers(squares)
        are_few = is_far.sum() <= _MAX_OUTLIER_SHARE * len(squares)
        far, total = self.squares[is_far].sum(dtype=float), squares.sum(dtype=float)
        return is_far & (are_few and far >= _MIN_OUTLIER_VARIANCE * total)


def _centre(x: Array) -> tuple[np.ndarray, bool]:
    """The median row, and whether a row of zeros is too unlikely to be a real one."""
    # A regular stride could fall on the first token of every sequence.
    chosen = np.unique(np.random.RandomState(0).randint(len(x), size=_CENTRE_ROWS))
    rows = np.nan_to_num(widened(x[chosen]), posinf=0, neginf=0)
    rows = rows[rows.any(axis=1)] if rows.any() else rows
    return np.median(rows, axis=0), max(np.mean(rows == 0), 0.5) ** x.shape[1] < 0.005


def scan_rows(
    x: Array,
    locate: Callable[[int], tuple[str, int]] = lambda row: ("The data", row),
    *,
    allow_gaps: bool = True,
    find_outliers: bool = False,
) -> RowStats:
    """Hashes the rows, and raises on an infinity or, unless `allow_gaps`, on a NaN.

    `locate` gives a row's file and position for that error. Padding and distances from the centre
    are computed only with `find_outliers`.
    """
    found = RowStats(*(np.zeros(len(x), kind) for kind in ("u8", bool, bool, bool, "f4")))
    centre, may_pad = _centre(x) if find_outliers and len(x) else (None, False)
    size = int(np.prod(x.shape[1:])) * x.dtype.itemsize
    word = np.dtype(np.uint8 if size % 4 else np.uint32)
    weights = np.random.RandomState(0).randint(2**63, size=size // word.itemsize, dtype="u8") | 1

    @np.errstate(over="ignore")
    def visit(span: slice) -> None:
        rows = np.ascontiguousarray(x[span])
        rows = rows.reshape(len(rows), -1)
        found.hashes[span] = np.einsum("ij,j->i", rows.view(word), weights)
        if (rows := widened(rows)).dtype.kind == "f" and not np.isfinite(rows).all():
            missing = np.isnan(rows)
            found.has_gap[span] = missing.any(axis=1)
            found.is_blank[span] = missing.all(axis=1) & (x.ndim == 2)
            is_holed = found.has_gap[span] & ~found.is_blank[span] & (not allow_gaps)
            if (is_bad := np.isinf(rows).any(axis=1) | is_holed).any():
                value = "a NaN" if is_holed[row := int(is_bad.argmax())] else "an infinity"
                file, row = locate(span.start + row)
                raise UsageError(
                    f"{file} has {value} in example {row:,} (counting from 0). Remove such "
                    "examples or fill in their values."
                )
            rows = rows if centre is None else np.where(missing, centre, rows)
        if centre is not None:
            found.is_padding[span] = may_pad and ~rows.any(axis=1)
            found.squares[span] = np.einsum("ij,ij->i", shifted := rows - centre, shifted)

    with ThreadPoolExecutor(min(cores(), 8)) as threads:
        list(threads.map(visit, row_blocks(x)))  # After an error, `map` cancels the rest.
    return found


def _stamps(files: Sequence[Path]) -> list[tuple[int, int, int, str]]:
    """Each file's size, times and path. Tools can reset its mtime, but not its ctime."""
    found = ((path.stat(), str(path.resolve())) for path in files)
    return [(about.st_size, about.st_ctime_ns, about.st_mtime_ns, name) for about, name in found]


def cached(
    files: Sequence[Path], key: object, find: Callable[[], Sequence[np.ndarray]]
) -> Sequence[np.ndarray]:
    """Returns `find()`, from the user's cache if `files` and `repr(key)` have not changed."""
    stamps, now = _stamps(files), time.time()
    is_small = sum(stamp[0] for stamp in stamps) < MIN_CACHED_BYTES
    if is_small or not stamps or now - max(stamp[1] for stamp in stamps) / 1e9 < _SETTLED_SECONDS:
        return find()
    from sae_jax.settings.provenance import package_digest  # Small data needs no JAX.

    name = hashlib.sha256(repr((package_digest(), key, stamps)).encode()).hexdigest()
    entry = cache_folder() / "passes" / f"{name}.npz"
    # A cache that is missing, damaged, full or read-only only means another pass.
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        with np.load(entry) as arrays:
            found = [*arrays.values()]
        os.utime(entry)
        return found
    found = [*find()]
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        trim_cache(
            entry.parent.glob("*.npz"), _MAX_CACHE_BYTES - sum(array.nbytes for array in found)
        )
        with tempfile.TemporaryDirectory(dir=entry.parent) as folder:
            np.savez(scratch := Path(folder, entry.name), *found)
            scratch.replace(entry)
    return found
