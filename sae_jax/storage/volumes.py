"""Where a run's files live: in a folder, or in a bucket behind a private local copy."""

import contextlib
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from sae_jax.buckets.addresses import Address
from sae_jax.buckets.copies import BucketCopy
from sae_jax.errors import UsageError, flag
from sae_jax.storage import files

LOCKS = ".locks"


class Volume:
    """The files in a local folder, by their names below it. Each appears whole or not at all.

    The methods that do nothing here are those that `BucketVolume` needs.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    def refresh(self) -> None:
        """Learn what other jobs have written."""

    def fetch(self, *names: str) -> None:
        """Make these files readable under `root`, if they exist."""

    def publish(self, names: Iterable[str], *, if_unchanged: bool = False) -> None:
        """Make files that were written under `root` durable, and visible to other jobs."""

    def local_file(self, name: str) -> Path:
        self.fetch(name)
        return self.root / name

    @contextlib.contextmanager
    def writing(self, name: str, *, if_unchanged: bool = False) -> Iterator[Path]:
        """Yield a scratch path, which becomes the file `name` if the block succeeds."""
        with files.atomic(self.root / name) as scratch:
            yield scratch
        self.publish([name], if_unchanged=if_unchanged)

    def is_file(self) -> bool:
        """Whether a file stands where the folder should."""
        return self.root.is_file()

    def names(self, folder: str = "") -> list[str]:
        return [path.name for path in (self.root / folder).glob("*")]

    def is_intact(self, name: str, *, thorough: bool = False) -> bool:
        return files.is_intact(self.root / name, thorough=thorough)

    def remove(self, name: str) -> None:
        (self.root / name).unlink(missing_ok=True)

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        """A lock to hold briefly, around changes to shared files. It may miss other machines."""
        return filelock.FileLock(self.root / LOCKS / "folder", is_singleton=True)

    @contextlib.contextmanager
    def claim(self, index: int, count: int) -> Iterator[None]:
        """Reserve slice `index` of `count`. Only the other slices of `count` may run beside it."""
        mine = self.root / LOCKS / f"{index}-of-{count}"
        with contextlib.ExitStack() as held:
            with self.exclusive():
                others = [path for path in mine.parent.glob("*-of-*") if _is_locked(path)]
                if any(p == mine or not p.name.endswith(f"-of-{count}") for p in others):
                    raise UsageError(
                        f"Another job is writing to {self.root}. Wait for it, or change "
                        f"{flag('out')}."
                    )
                held.enter_context(filelock.FileLock(mine))
                if not others:
                    files.remove_leftovers(self.root)
            yield


def _is_locked(path: Path) -> bool:
    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except filelock.Timeout:
        return True


class BucketVolume(Volume):
    """A folder in a bucket. It has no locks, since a pre-empted job would leave its own behind."""

    def __init__(self, address: Address) -> None:
        super().__init__(Path(tempfile.mkdtemp(prefix="sae-jax-")))
        weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)
        self._copy = BucketCopy(address, self.root)
        self.refresh()

    def refresh(self) -> None:
        self._copy.remote = self._copy.list_folder("")

    def fetch(self, *names: str) -> None:
        self._copy.fetch(names)

    def publish(self, names: Iterable[str], *, if_unchanged: bool = False) -> None:
        self._copy.upload(names := list(names), if_unchanged=if_unchanged)
        # A scan's arrays may outgrow the local disk, and few of them are read again.
        for name in names:
            if name.endswith(".npz"):
                self._copy.evict(name)

    def is_file(self) -> bool:
        return not self._copy.remote and "" in self._copy.list_path("")

    def names(self, folder: str = "") -> list[str]:
        prefix = f"{folder}/".lstrip("/")
        below = (name[len(prefix) :] for name in [*self._copy.remote] if name.startswith(prefix))
        return list({name.partition("/")[0] for name in below})

    def is_intact(self, name: str, *, thorough: bool = False) -> bool:
        # A bucket lists no upload before it is complete, so nothing need be downloaded.
        return name in self._copy.remote and self._copy.remote[name].size > 0

    def remove(self, name: str) -> None:
        self._copy.delete(name)

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def claim(self, index: int, count: int) -> Iterator[None]:
        self._copy.connect(patient=True)
        yield
