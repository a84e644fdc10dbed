"""Guards on reading: size limits that are checked before decoding, and errors for damaged files."""

import contextlib
import lzma
import math
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from compression.zstd import ZstdError
from io import BufferedIOBase

import numpy as np
import numpy.typing as npt

from sae_jax.errors import UsageError, printable
from sae_jax.resources import aligned_empty

GIB = 2**30
MAX_ARRAY_BYTES = 8 * GIB  # CIFAR-10 takes 0.17 GiB.
MAX_CSV_BYTES = GIB
MAX_IMAGE_PIXELS = 150_000_000
_UNPACKING = (zlib.error, lzma.LZMAError, ZstdError, tarfile.TarError, zipfile.BadZipFile)
DAMAGE_ERRORS = (OSError, EOFError, *_UNPACKING)


def allocate(
    shape: Sequence[int], dtype: npt.DTypeLike, what: object, fix: str = "Use fewer examples."
) -> np.ndarray:
    """Returns an uninitialised array, or raises an error about `what` if it is too large."""
    check_size(math.prod(shape) * np.dtype(dtype).itemsize, what, fix)
    return np.empty(shape, dtype) if np.dtype(dtype).hasobject else aligned_empty(shape, dtype)


def check_size(size: int, what: object, fix: str = "Use fewer examples.") -> None:
    if size > MAX_ARRAY_BYTES:
        raise UsageError(
            f"{what} would take {size / GIB:,.1f} GiB in memory, and the limit is "
            f"{MAX_ARRAY_BYTES / GIB:g} GiB. {fix}"
        )


@contextlib.contextmanager
def reporting_damage(what: object, *library_errors: type[Exception]) -> Iterator[None]:
    """Turns the errors of reading and unpacking into a message that names `what`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(printable(str(error))) from error.__cause__
    except MemoryError as error:
        raise UsageError(f"{what} does not fit in memory. Use fewer examples.") from error
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(f"Cannot read {error.filename or what}: {error.strerror}.") from error
    except DAMAGE_ERRORS + library_errors as error:
        reason = printable(str(error).partition("\n")[0].rstrip(".:"))
        fix = "Copy or download it again."
        raise UsageError(f"{what} is truncated or damaged ({reason}). {fix}") from error


def read_exactly(stream: BufferedIOBase, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError("it ends early")
    return data
