"""Where the engine keeps shared stages, checkpoints and chunk widths."""

from pathlib import Path
from typing import Protocol, TypeVar, cast

from sae_jax.storage import files, trees

T = TypeVar("T")


class Store(Protocol):
    """Named results by name."""

    def __contains__(self, name: str, /) -> bool: ...
    def read(self, name: str, kind: type[T]) -> T: ...
    def write(self, name: str, value: object) -> None: ...
    def drop(self, name: str) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self.values: dict[str, object] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def read(self, name: str, kind: type[T]) -> T:
        return cast(T, self.values[name])

    def write(self, name: str, value: object) -> None:
        self.values[name] = value

    def drop(self, name: str) -> None:
        self.values.pop(name, None)


class FolderStore:
    """One file per name. What other `code` stored is never read, nor is a file cut short."""

    def __init__(self, folder: Path, code: str) -> None:
        self._folder, self._code = folder, code

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}-{self._code}.npz"

    def __contains__(self, name: str) -> bool:
        return files.is_whole(self._path(name))

    def read(self, name: str, kind: type[T]) -> T:
        return trees.named(kind, trees.read_tree(self._path(name)))

    def write(self, name: str, value: object) -> None:
        with files.atomic(self._path(name)) as scratch:
            trees.write_tree(scratch, value)

    def drop(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)
