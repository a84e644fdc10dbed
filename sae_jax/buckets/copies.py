"""Local copies of a bucket's files. Copies of inputs stay in the cache for the next job."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

import filelock

from sae_jax.buckets.addresses import Address, locate
from sae_jax.errors import UsageError
from sae_jax.resources import cache_folder

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion
    from obstore.store import ClientConfig, GCSCredentialProvider, RetryConfig

_TRANSFERS = 16
_PIECE_BYTES = 2**24
_MOST_PARTS = 10_000
"""S3 and GCS allow one upload this many parts."""
# The default limit of 30 seconds covers a whole download, however large. Plain HTTP comes into use
# only if the user names such an endpoint.
_CLIENT: ClientConfig = {"timeout": "1d", "read_timeout": "60s", "allow_http": True}
_PATIENCE: RetryConfig = {"max_retries": 1000, "retry_timeout": timedelta(minutes=3)}
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_REASON = re.compile(r"<Message>(.*?)</Message>", re.S)
_LOGIN = re.compile(r"//\S*@")
_RESUME_POINTS = 20
"""How often a download records its progress, so that a stopped job can go on from there."""


class WriteConflict(OSError):
    """Another job changed a file after this one read it."""


class _RemoteFile(NamedTuple):
    tag: str | None
    """Changes whenever the content does."""
    size: int


def _workload_identity() -> GCSCredentialProvider | None:
    """Credentials from a file of a federated identity, which obstore cannot read by itself."""
    if not (path := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")):
        return None
    if not re.search(rb'"type":\s*"(external|impersonated)_', Path(path).read_bytes()):
        return None
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    try:
        credentials, _ = google.auth.default(_SCOPES)
    except google.auth.exceptions.GoogleAuthError as error:
        raise OSError(
            f"Cannot use the identity in {path}: {str(error.args[0]).rstrip('.')}"
        ) from None
    return GoogleCredentialProvider(credentials)


class BucketCopy:
    """The files below `address`, copied to and from the folder `root` one by one.

    Names are relative to the address, and the empty name is the address itself.
    """

    def __init__(self, address: Address, root: Path) -> None:
        self.address, self.root = address, root
        self.remote: dict[str, _RemoteFile] = {}
        """The files in the bucket when it was last listed, with this copy's own changes."""
        self.local: dict[str, UpdateVersion] = {}
        """The version of each file under `root`."""
        self.connect(patient=False)

    def connect(self, *, patient: bool) -> None:
        """A wrong address should fail in seconds. A `patient` client retries through an outage."""
        from obstore import store  # Only a job that names a bucket needs the library.

        identity = _workload_identity() if self.address.scheme == "gs" else None
        with self._plain_errors():
            self._store = store.from_url(
                f"{self.address.scheme}://{self.address.bucket}",
                client_options=_CLIENT,
                retry_config=_PATIENCE if patient else None,
                credential_provider=identity,
            )

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Shorten obstore's errors, which run to pages and may quote a request's credentials."""
        from obstore import exceptions

        try:
            yield
        except exceptions.AlreadyExistsError, exceptions.PreconditionError:
            raise WriteConflict(f"Another job has just changed {self.address}") from None
        except exceptions.BaseError as error:
            told = _REASON.search(str(error))
            reason = told[1] if told else str(error).partition("\n")[0].partition("<?xml")[0]
            reason = _LOGIN.sub("//", reason)
            raise OSError(f"Cannot use {self.address}: {reason.rstrip('.: ')}") from None

    def _key(self, name: str) -> str:
        return (self.address / name).key

    def list_path(self, name: str) -> dict[str, _RemoteFile]:
        """The file `name`, or else every file in the folder of that name."""
        with self._plain_errors(), contextlib.suppress(FileNotFoundError):
            if key := self._key(name):
                found = self._store.head(key)
                return {name: _RemoteFile(found["e_tag"], found["size"])}
        return self.list_folder(name)

    def list_folder(self, folder: str, *, deep: bool = True) -> dict[str, _RemoteFile]:
        """The files in a folder, without the empty objects by which consoles mark folders."""
        with self._plain_errors():
            key = self._key(folder)
            if deep:
                found = self._store.list(key).collect()
            else:
                found = self._store.list_with_delimiter(key)["objects"]
        parents = {parent for file in found for parent in PurePosixPath(file["path"]).parents}
        listing = {}
        for file in found:
            path = PurePosixPath(file["path"])
            if file["size"] or (path.suffix and path not in parents and file["path"] != key):
                name = file["path"].removeprefix(self.address.key).lstrip("/")
                listing[name] = _RemoteFile(file["e_tag"], file["size"])
        return listing

    def outdated(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.remote and not self._is_current(name)]

    def _is_current(self, name: str) -> bool:
        is_same = name in self.local and self.local[name]["e_tag"] == self.remote[name].tag
        return is_same and (self.root / name).is_file()

    def fetch(self, names: Iterable[str]) -> None:
        """Bring these local files into line with `remote`, by downloading or evicting them."""
        names = list(names)
        _in_parallel(self._download, self.outdated(names))
        for name in names:
            if name not in self.remote:
                self.evict(name)

    def _download(self, name: str) -> None:
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".{path.name}.partial")
        try:
            with self._plain_errors(), scratch.open("wb") as file:
                found = self._store.get(self._key(name))
                about = found.meta
                file.writelines(found.stream(_PIECE_BYTES))
            scratch.replace(path)
            self._record_version(name, about["e_tag"], about["version"])
        except FileNotFoundError:
            self.remote.pop(name, None)
        finally:
            scratch.unlink(missing_ok=True)

    def _record_version(self, name: str, tag: str | None, version: str | None) -> None:
        self.local[name] = {"e_tag": tag, "version": version} if version else {"e_tag": tag}
        self.remote[name] = _RemoteFile(tag, (self.root / name).stat().st_size)

    def upload(self, names: Iterable[str], *, if_unchanged: bool = False) -> None:
        """With `if_unchanged`, raise `WriteConflict` if another job has written the file since."""

        def put(name: str) -> None:
            before = self.local.pop(name, None)
            mode: PutMode = (before or "create") if if_unchanged else "overwrite"
            piece = max(_PIECE_BYTES, (path := self.root / name).stat().st_size // _MOST_PARTS + 1)
            with self._plain_errors():
                sent = self._store.put(self._key(name), path, mode=mode, chunk_size=piece)
            self._record_version(name, sent["e_tag"], sent["version"])

        _in_parallel(put, list(names))

    def evict(self, name: str) -> None:
        """Delete the local file, and leave the one in the bucket."""
        if self.local.pop(name, None):
            (self.root / name).unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        self.evict(name)
        if self.remote.pop(name, None):
            with self._plain_errors(), contextlib.suppress(FileNotFoundError):
                self._store.delete(self._key(name))


def _in_parallel(transfer: Callable[[str], None], names: list[str]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as threads:
        list(threads.map(transfer, names))


def local_input(place: str | os.PathLike[str]) -> Path:
    """Return a local path as it is, and for a bucket's address a current copy."""
    if isinstance(found := locate(place), Path):
        return found
    path = local_copy(found, [""])
    if not path.exists():
        raise UsageError(f"There is no file or folder at {found}.")
    return path


def local_copy(address: Address, parts: Sequence[str], *, top_files: bool = False) -> Path:
    """A copy of these files and folders of `address`. Only what has changed is downloaded."""
    home = cache_folder() / "buckets" / hashlib.sha256(os.fsencode(address)).hexdigest()[:16]
    # The last name is kept, since a reader is chosen by the suffix.
    root = home / "copy" / Path(address.key).name

    def is_asked(name: str) -> bool:
        return any(map(Path(name).is_relative_to, parts)) or (top_files and "/" not in name)

    try:
        copy = BucketCopy(address, root)
        copy.remote = copy.list_folder("", deep=False) if top_files else {}
        for part in parts:
            copy.remote |= copy.list_path(part)
        with filelock.FileLock(home / "lock"):
            _update(copy, home, is_asked)
    except OSError as error:
        raise UsageError(f"{error}.") from None
    return root


def _update(copy: BucketCopy, home: Path, is_asked: Callable[[str], bool]) -> None:
    record, scratch = home / "versions.json", home / "versions.partial"
    copy.local = json.loads(record.read_bytes()) if record.exists() else {}
    for name in [name for name in copy.local if name not in copy.remote and is_asked(name)]:
        copy.evict(name)
        with contextlib.suppress(OSError):  # An empty folder would read as a class of images.
            os.removedirs((copy.root / name).parent)
    names = copy.outdated(copy.remote)
    needed, free = sum(copy.remote[name].size for name in names), shutil.disk_usage(home).free
    if needed > free:
        raise UsageError(
            f"A copy of {copy.address} needs {needed / 1e9:,.1f} GB, and {cache_folder()} has "
            f"{free / 1e9:,.1f} GB free. Set XDG_CACHE_HOME to a larger disk, or mount the bucket "
            "and give that path."
        )
    step = max(_TRANSFERS, len(names) // _RESUME_POINTS)
    for start in range(0, len(names), step):
        copy.fetch(names[start : start + step])
        scratch.write_text(json.dumps(copy.local))
        scratch.replace(record)
