"""Where the engine keeps shared stages, checkpoints and chunk widths."""

import re
from typing import Protocol, cast

import jax
import numpy as np

from sae_jax.storage import trees
from sae_jax.storage.volumes import Volume, local_file, writing

_FOLDER, _CHECKPOINT, _PART = "stages", "checkpoint-", "part-"


class Store(Protocol):
    """Named results by name."""

    def __contains__(self, name: str, /) -> bool: ...
    def read[T](self, name: str, kind: type[T]) -> T: ...
    def write(self, name: str, value: object) -> None: ...
    def drop(self, name: str) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self.values: dict[str, object] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def read[T](self, name: str, kind: type[T]) -> T:
        return cast(T, self.values[name])

    def write(self, name: str, value: object) -> None:
        # An unfinished task goes on to overwrite the arrays of its checkpoint.
        if name.startswith(_CHECKPOINT):
            value = jax.tree.map(lambda x: np.array(x) if hasattr(x, "shape") else x, value)
        self.values[name] = value

    def drop(self, name: str) -> None:
        self.values.pop(name, None)


class FolderStore:
    """One file per name. What other `code` stored is never read, nor is a file cut short.

    Jobs may work on one stage at the same time, so each has its own file for unfinished work: a
    name that starts with `checkpoint-`, or with `part-`, which only continues the same job's parts.
    """

    def __init__(self, volume: Volume, code: str, index: int = 0, count: int = 1) -> None:
        self._volume, self._code, self._count = volume, code, count
        self._job = f"{index}-of-{count}"
        # No job of another split runs beside this one, so their checkpoints are free to take up.
        self._inherited = {
            found[1]: f"{_FOLDER}/{found[0]}"
            for name in volume.names(_FOLDER)
            if (found := re.fullmatch(rf"({_CHECKPOINT}.*)-{code}\.\d+-of-(\d+)\.npz", name))
            and int(found[2]) != count
        }

    def _own(self, name: str) -> str:
        job = f".{self._job}" if name.startswith((_CHECKPOINT, _PART)) else ""
        return f"{_FOLDER}/{name}-{self._code}{job}.npz"

    def _file(self, name: str) -> str:
        is_inherited = name in self._inherited and not self._volume.is_whole(self._own(name))
        return self._inherited[name] if is_inherited else self._own(name)

    def __contains__(self, name: str) -> bool:
        return self._volume.is_whole(self._file(name))

    def read[T](self, name: str, kind: type[T]) -> T:
        return trees.named(kind, trees.read_tree(local_file(self._volume, self._file(name))))

    def write(self, name: str, value: object) -> None:
        with writing(self._volume, self._own(name)) as scratch:
            trees.write_tree(scratch, value)

    def drop(self, name: str) -> None:
        self._volume.remove(self._own(name))
        if self._count == 1 and name in self._inherited:
            self._volume.remove(self._inherited.pop(name))
