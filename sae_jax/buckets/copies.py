"""Local copies of a bucket's files, fetched and sent one by one. Inputs stay for the next job."""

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

TRANSFERS = 16
_PIECE_BYTES = 2**24
_MOST_PARTS = 10_000
"""Of one upload, in S3 and in GCS."""
# The default limit of 30 seconds covers a whole download, however large. Plain HTTP comes into use
# only if the user names such an endpoint.
_CLIENT: ClientConfig = {"timeout": "1d", "read_timeout": "60s", "allow_http": True}
_PATIENCE: RetryConfig = {"max_retries": 1000, "retry_timeout": timedelta(minutes=3)}
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_REASON = re.compile(r"<Message>(.*?)</Message>", re.S)
_LOGIN = re.compile(r"//\S*@")
_RECORDS = 20
"""How often a download notes its progress, which is where a stopped job takes it up."""


class Conflict(OSError):
    """Another job changed a file after this one read it."""


class Listed(NamedTuple):
    tag: str | None
    """Changes whenever the content does."""
    size: int


def _workload_identity() -> GCSCredentialProvider | None:
    """obstore reads a service account's key, but not a file that federates another identity."""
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


class Copy:
    """Names are relative to `address`, and the empty name is the address itself."""

    def __init__(self, address: Address, root: Path) -> None:
        self.address, self.root = address, root
        self.listed: dict[str, Listed] = {}
        """What the bucket held when last asked, with this copy's own changes."""
        self.held: dict[str, UpdateVersion] = {}
        """The version of each file that is here."""
        self.connect(patient=False)

    def connect(self, *, patient: bool) -> None:
        """A wrong address should fail in seconds, but a job under way should outlast an outage."""
        from obstore import store  # Only a job that names a bucket needs the library.

        identity = _workload_identity() if self.address.scheme == "gs" else None
        with self._explaining():
            self._store = store.from_url(
                f"{self.address.scheme}://{self.address.bucket}",
                client_options=_CLIENT,
                retry_config=_PATIENCE if patient else None,
                credential_provider=identity,
            )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """The library's errors run to pages, and a server's may quote a request's credentials."""
        from obstore import exceptions

        try:
            yield
        except exceptions.AlreadyExistsError, exceptions.PreconditionError:
            raise Conflict(f"Another job has just changed {self.address}") from None
        except exceptions.BaseError as error:
            told = _REASON.search(str(error))
            reason = told[1] if told else str(error).partition("\n")[0].partition("<?xml")[0]
            reason = _LOGIN.sub("//", reason)
            raise OSError(f"Cannot use {self.address}: {reason.rstrip('.: ')}") from None

    def _key(self, name: str) -> str:
        return (self.address / name).key

    def _name(self, key: str) -> str:
        return key.removeprefix(self.address.key).lstrip("/")

    def look_at(self, name: str) -> dict[str, Listed]:
        """The file `name`, or else every file in the folder of that name."""
        with self._explaining(), contextlib.suppress(FileNotFoundError):
            if key := self._key(name):
                found = self._store.head(key)
                return {name: Listed(found["e_tag"], found["size"])}
        return self.files_in(name)

    def files_in(self, folder: str, *, deep: bool = True) -> dict[str, Listed]:
        """Consoles make empty objects to stand for folders, and those are left out."""
        with self._explaining():
            key = self._key(folder)
            if deep:
                found = self._store.list(key).collect()
            else:
                found = self._store.list_with_delimiter(key)["objects"]
        parents = {parent for file in found for parent in PurePosixPath(file["path"]).parents}
        return {
            self._name(file["path"]): Listed(file["e_tag"], file["size"])
            for file in found
            for path in [PurePosixPath(file["path"])]
            if file["size"] or (path.suffix and path not in parents and file["path"] != key)
        }

    def outdated(self, names: Iterable[str]) -> list[str]:
        return [
            name
            for name in names
            if name in self.listed
            and not (
                name in self.held
                and self.held[name]["e_tag"] == self.listed[name].tag
                and (self.root / name).is_file()
            )
        ]

    def fetch(self, names: Iterable[str]) -> None:
        """Make these files here what `listed` says, which for some is absent."""
        names = list(names)
        _side_by_side(self._download, self.outdated(names))
        for name in names:
            if name not in self.listed:
                self.forget(name)

    def _download(self, name: str) -> None:
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        scratch = path.with_name(f".{path.name}.partial")
        try:
            with self._explaining(), scratch.open("wb") as file:
                found = self._store.get(self._key(name))
                about = found.meta
                file.writelines(found.stream(_PIECE_BYTES))
            scratch.replace(path)
            self._note(name, about["e_tag"], about["version"])
        except FileNotFoundError:
            self.listed.pop(name, None)
        finally:
            scratch.unlink(missing_ok=True)

    def _note(self, name: str, tag: str | None, version: str | None) -> None:
        self.held[name] = {"e_tag": tag, "version": version} if version else {"e_tag": tag}
        self.listed[name] = Listed(tag, (self.root / name).stat().st_size)

    def send(self, names: Iterable[str], *, if_unchanged: bool = False) -> None:
        """Each appears whole. With `if_unchanged`, a file that another job wrote is a conflict."""

        def upload(name: str) -> None:
            before = self.held.pop(name, None)
            mode: PutMode = (before or "create") if if_unchanged else "overwrite"
            with self._explaining():
                piece = max(_PIECE_BYTES, (self.root / name).stat().st_size // _MOST_PARTS + 1)
                sent = self._store.put(
                    self._key(name), self.root / name, mode=mode, chunk_size=piece
                )
            self._note(name, sent["e_tag"], sent["version"])

        _side_by_side(upload, list(names))

    def forget(self, name: str) -> None:
        """Give up the local file alone."""
        if self.held.pop(name, None):
            (self.root / name).unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        self.forget(name)
        if self.listed.pop(name, None):
            with self._explaining(), contextlib.suppress(FileNotFoundError):
                self._store.delete(self._key(name))


def _side_by_side(transfer: Callable[[str], None], names: list[str]) -> None:
    with ThreadPoolExecutor(TRANSFERS) as threads:
        list(threads.map(transfer, names))


def local_input(place: str | os.PathLike[str]) -> Path:
    """A local path as it is, and for an address a current copy."""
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
        copy = Copy(address, root)
        copy.listed = copy.files_in("", deep=False) if top_files else {}
        for part in parts:
            copy.listed |= copy.look_at(part)
        with filelock.FileLock(home / "lock"):
            _update(copy, home, is_asked)
    except OSError as error:
        raise UsageError(f"{error}.") from None
    return root


def _update(copy: Copy, home: Path, is_asked: Callable[[str], bool]) -> None:
    record, scratch = home / "versions.json", home / "versions.partial"
    copy.held = json.loads(record.read_bytes()) if record.exists() else {}
    for name in [name for name in copy.held if name not in copy.listed and is_asked(name)]:
        copy.forget(name)
        with contextlib.suppress(OSError):  # An emptied folder could pass for a class.
            os.removedirs((copy.root / name).parent)
    names = copy.outdated(copy.listed)
    _check_room(copy.address, sum(copy.listed[name].size for name in names), home)
    step = max(TRANSFERS, len(names) // _RECORDS)
    for start in range(0, len(names), step):
        copy.fetch(names[start : start + step])
        scratch.write_text(json.dumps(copy.held))
        scratch.replace(record)


def _check_room(address: Address, needed: int, home: Path) -> None:
    if needed > (free := shutil.disk_usage(home).free):
        raise UsageError(
            f"A copy of {address} needs {needed / 1e9:,.1f} GB, and {cache_folder()} has "
            f"{free / 1e9:,.1f} GB free. Set XDG_CACHE_HOME to a larger disk, or mount the bucket "
            "and give that path."
        )
