"""Tell a bucket's address from a local path."""

import dataclasses
import os
import posixpath
import re
from pathlib import Path

from sae_jax.errors import UsageError

# One slash is enough, since a `Path` folds the two into one.
_ANY_ADDRESS = re.compile(r"([a-zA-Z][\w+.-]+):/+(.*)", re.S)
_BUCKET_AND_KEY = re.compile(r"([\w.-]+)(/[^?]*)?")


@dataclasses.dataclass(frozen=True)
class Address:
    """A file or a folder in a bucket. It never holds credentials, so it is safe to show."""

    scheme: str
    bucket: str
    key: str

    def __truediv__(self, name: str) -> Address:
        return dataclasses.replace(self, key=posixpath.join(self.key, name).strip("/"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".rstrip("/")

    def __fspath__(self) -> str:
        return str(self)


def locate(place: str | os.PathLike[str]) -> Path | Address:
    """Parse a local path or a bucket's address. Errors omit the text, which may hold a secret."""
    if not (found := _ANY_ADDRESS.fullmatch(os.fspath(place))):
        return Path(place).expanduser()
    if (scheme := found[1].lower()) not in ("gs", "s3"):
        raise UsageError(
            f"{scheme}:// addresses are not supported. Give a local path, gs://BUCKET/PATH or "
            "s3://BUCKET/PATH."
        )
    parts = _BUCKET_AND_KEY.fullmatch(found[2])
    names = [name for name in (parts[2] or "").split("/") if name] if parts else []
    if not parts or {".", ".."} & set(names):
        raise UsageError(
            f"Write the address as {scheme}://BUCKET/PATH, with no '..' and no options. "
            "Credentials come from the environment."
        )
    return Address(scheme, parts[1], "/".join(names))
