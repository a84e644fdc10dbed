"""Guards on reading: size limits, checked before anything is decoded, and reports of damage."""

import contextlib
import lzma
import math
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from io import BufferedIOBase

import numpy as np
import numpy.typing as npt

from sae_jax.data.spelling import printable
from sae_jax.errors import UsageError

GIB = 2**30
MAX_ARRAY_BYTES = 8 * GIB  # CIFAR-10 takes 0.17 GiB.
MAX_CSV_BYTES = GIB
MAX_IMAGE_PIXELS = 150_000_000
_BLOCK_BYTES = 2**20  # Small enough to stay in the cache between a read and its conversion.
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


def allocate(
    shape: Sequence[int], dtype: npt.DTypeLike, what: object, fix: str = "Use fewer examples."
) -> np.ndarray:
    """An uninitialised array for `what`, unless it is past the limit."""
    check_size(math.prod(shape) * np.dtype(dtype).itemsize, what, fix)
    return np.empty(shape, dtype)


def check_size(size: int, what: object, fix: str = "Use fewer examples.") -> None:
    if size > MAX_ARRAY_BYTES:
        raise UsageError(
            f"{what} would take {size / GIB:,.1f} GiB in memory, and the limit is "
            f"{MAX_ARRAY_BYTES / GIB:g} GiB. {fix}"
        )


def row_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Consecutive views of `array`, so that work on it needs only small temporaries."""
    rows = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), rows):
        yield array[start : start + rows]


@contextlib.contextmanager
def reporting_damage(what: object) -> Iterator[None]:
    """Turns the errors of reading and unpacking into a message that names `what`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(printable(str(error))) from error.__cause__
    except MemoryError as error:
        raise UsageError(f"{what} does not fit in memory. Use fewer examples.") from error
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(f"Cannot read {error.filename or what}: {error.strerror}.") from error
    except _DAMAGE as error:
        reason = printable(str(error).partition("\n")[0].rstrip(".:"))
        fix = "Copy or download it again."
        raise UsageError(f"{what} is truncated or damaged ({reason}). {fix}") from error


def read_exactly(stream: BufferedIOBase, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError("it ends early")
    return data
