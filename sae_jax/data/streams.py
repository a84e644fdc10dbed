"""Binary files into arrays, with damage reported as such."""

import contextlib
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from sae_jax.data.limits import row_blocks
from sae_jax.errors import UsageError


@contextlib.contextmanager
def reporting_damage(what: object) -> Iterator[None]:
    """Turns the errors of reading and unpacking into a message that names `what`."""
    try:
        yield
    except (PermissionError, FileNotFoundError) as error:
        raise UsageError(f"Cannot read {error.filename or what}: {error.strerror}.") from error
    except (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
        reason = str(error).partition("\n")[0].rstrip(".:")
        raise UsageError(
            f"{what} is truncated or damaged ({reason}). Copy or download it again."
        ) from error


def read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError("it ends early")
    return data


def fill(array: np.ndarray, stream: IO[bytes]) -> None:
    """Reads `array`'s bytes a block at a time, so the file is never held twice."""
    for block in row_blocks(array):
        data = read_exactly(stream, block.nbytes)
        block[...] = np.frombuffer(data, block.dtype).reshape(block.shape)
