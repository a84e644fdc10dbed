"""Where a run's files live: in a folder, or in a bucket behind a private local copy."""

import contextlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

import filelock

from sae_jax.buckets.addresses import Address, locate
from sae_jax.buckets.copies import Copy
from sae_jax.errors import UsageError, flag
from sae_jax.storage import files

LOCKS = ".locks"


class Volume(Protocol):
    """Files by their names below the run. A file appears whole or not at all."""

    root: Path
    """The local folder through which they are read and written."""

    @property
    def location(self) -> Path | Address: ...

    def refresh(self) -> None:
        """Learn what other jobs have written."""

    def is_file(self) -> bool:
        """Whether a file stands where the run's folder should."""

    def names(self, folder: str = "") -> list[str]: ...

    def fetch(self, *names: str) -> None:
        """Make these files readable under `root`, if they exist."""

    def is_whole(self, name: str, *, thorough: bool = False) -> bool: ...

    def publish(self, names: Iterable[str], *, if_unchanged: bool = False) -> None:
        """Make files that were written under `root` last, and visible to other jobs."""

    def remove(self, name: str) -> None: ...

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        """Held briefly, around changes to shared files. It may not reach other machines."""

    def claim(self, index: int, count: int) -> contextlib.AbstractContextManager[None]:
        """Held by a job for as long as it works on one slice of the run."""


class FolderVolume:
    def __init__(self, root: Path) -> None:
        self.root = self.location = root

    def refresh(self) -> None:
        pass

    def is_file(self) -> bool:
        return self.root.is_file()

    def names(self, folder: str = "") -> list[str]:
        return [path.name for path in (self.root / folder).glob("*")]

    def fetch(self, *names: str) -> None:
        pass

    def is_whole(self, name: str, *, thorough: bool = False) -> bool:
        return files.is_whole(self.root / name, thorough=thorough)

    def publish(self, names: Iterable[str], *, if_unchanged: bool = False) -> None:
        pass

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def exclusive(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.root / LOCKS / "folder", is_singleton=True)

    @contextlib.contextmanager
    def claim(self, index: int, count: int) -> Iterator[None]:
        """Only other slices of the same split may run beside it."""
        mine = self.root / LOCKS / f"{index}-of-{count}"
        with contextlib.ExitStack() as held:
            with self.exclusive():
                others = [path for path in mine.parent.glob("*-of-*") if _is_held(path)]
                if any(p == mine or not p.name.endswith(f"-of-{count}") for p in others):
                    raise UsageError(
                        f"Another job is writing to {self.root}. Wait for it, or change "
                        f"{flag('out')}."
                    )
                held.enter_context(filelock.FileLock(mine))
                if not others:
                    files.remove_leftovers(self.root)
            yield


def _is_held(path: Path) -> bool:
    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except filelock.Timeout:
        return True


class BucketVolume:
    """It has no locks: one that a pre-empted job left behind would hold up its successor."""

    def __init__(self, address: Address) -> None:
        self.location, self.root = address, Path(tempfile.mkdtemp(prefix="sae-jax-"))
        weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)
        self._copy = Copy(address, self.root)
        self.refresh()

    def refresh(self) -> None:
        self._copy.listed = self._copy.files_in("")

    def is_file(self) -> bool:
        return not self._copy.listed and "" in self._copy.look_at("")

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{folder}/".lstrip("/")
        below = (name[len(prefix) :] for name in [*self._copy.listed] if name.startswith(prefix))
        return list({name.partition("/")[0] for name in below})

    def fetch(self, *names: str) -> None:
        self._copy.fetch(names)

    def is_whole(self, name: str, *, thorough: bool = False) -> bool:
        """A bucket shows no upload before it is complete, so nothing need be downloaded."""
        return name in self._copy.listed and self._copy.listed[name].size > 0

    def publish(self, names: Iterable[str], *, if_unchanged: bool = False) -> None:
        self._copy.send(names := list(names), if_unchanged=if_unchanged)
        # A scan's arrays may outgrow the local disk, and few of them are read again.
        for name in names:
            if name.endswith(".npz"):
                self._copy.forget(name)

    def remove(self, name: str) -> None:
        self._copy.delete(name)

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def claim(self, index: int, count: int) -> contextlib.AbstractContextManager[None]:
        self._copy.connect(patient=True)
        return contextlib.nullcontext()


def volume_at(place: str | os.PathLike[str]) -> Volume:
    found = locate(place)
    return FolderVolume(found) if isinstance(found, Path) else BucketVolume(found)


def local_file(volume: Volume, name: str) -> Path:
    volume.fetch(name)
    return volume.root / name


@contextlib.contextmanager
def writing(volume: Volume, name: str, *, if_unchanged: bool = False) -> Iterator[Path]:
    """A scratch path that becomes the file `name` if the block succeeds."""
    with files.atomic(volume.root / name) as scratch:
        yield scratch
    volume.publish([name], if_unchanged=if_unchanged)
