"""Where the engine keeps the results of shared stages, checkpoints and chunk widths, by name."""

import re
from typing import cast

import jax
import numpy as np

from sae_jax.storage import trees
from sae_jax.storage.volumes import Volume

type Store = MemoryStore | FolderStore
_FOLDER, _CHECKPOINT, _PART = "stages", "checkpoint-", "part-"


class MemoryStore(dict[str, object]):
    """The store of a job that has no folder."""

    def read[T](self, name: str, kind: type[T]) -> T:
        return cast(T, self[name])

    def write(self, name: str, value: object) -> None:
        # A checkpoint is copied, since its task goes on to overwrite the arrays.
        if name.startswith(_CHECKPOINT):
            value = jax.tree.map(lambda x: np.array(x) if hasattr(x, "shape") else x, value)
        self[name] = value

    def drop(self, name: str) -> None:
        self.pop(name, None)


class FolderStore:
    """One file for each name. Files that other `code` wrote, or that are cut short, are ignored.

    Several jobs may work on one task at once, so checkpoints and saved parts are named after the
    job that wrote them: number `index` of `count`.
    """

    def __init__(self, volume: Volume, code: str, index: int = 0, count: int = 1) -> None:
        self._volume, self._code, self._count = volume, code, count
        self._job = f"{index}-of-{count}"
        # Jobs with another `count` never run beside this one, so it may use their checkpoints.
        self._inherited = {
            found[1]: f"{_FOLDER}/{found[0]}"
            for name in volume.names(_FOLDER)
            if (found := re.fullmatch(rf"({_CHECKPOINT}.*)-{code}\.\d+-of-(\d+)\.npz", name))
            and int(found[2]) != count
        }

    def _own_file(self, name: str) -> str:
        job = f".{self._job}" if name.startswith((_CHECKPOINT, _PART)) else ""
        return f"{_FOLDER}/{name}-{self._code}{job}.npz"

    def _file(self, name: str) -> str:
        is_inherited = name in self._inherited and not self._volume.is_intact(self._own_file(name))
        return self._inherited[name] if is_inherited else self._own_file(name)

    def __contains__(self, name: str) -> bool:
        return self._volume.is_intact(self._file(name))

    def read[T](self, name: str, kind: type[T]) -> T:
        return trees.named(kind, trees.read_tree(self._volume.local_file(self._file(name))))

    def write(self, name: str, value: object) -> None:
        with self._volume.writing(self._own_file(name)) as scratch:
            trees.write_tree(scratch, value)

    def drop(self, name: str) -> None:
        self._volume.remove(self._own_file(name))
        if self._count == 1 and name in self._inherited:
            self._volume.remove(self._inherited.pop(name))
