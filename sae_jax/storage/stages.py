"""Where the engine keeps shared stages, checkpoints and chunk widths."""

from pathlib import Path
from typing import Any, Protocol

from sae_jax.storage import files


class Store(Protocol):
    """Trees of arrays by name. A plain dict is one."""

    def __contains__(self, name: str, /) -> bool: ...
    def __getitem__(self, name: str, /) -> Any: ...
    def __setitem__(self, name: str, tree: Any, /) -> None: ...
    def __delitem__(self, name: str, /) -> None: ...


class FolderStore:
    """A `Store` with one file per name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.npz"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def __getitem__(self, name: str) -> Any:
        return files.read_tree(self._path(name))

    def __setitem__(self, name: str, tree: Any) -> None:
        with files.atomic(self._path(name)) as scratch:
            files.write_tree(scratch, tree)

    def __delitem__(self, name: str) -> None:
        files.remove(self._path(name))
