"""Reading bytes, with damage reported as such."""

import contextlib
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from io import BufferedIOBase

from sae_jax.data.spelling import printable
from sae_jax.errors import UsageError

_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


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
