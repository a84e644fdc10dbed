"""Files that appear whole or not at all."""

import contextlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sae_jax.errors import UsageError

PARTIAL = ".partial"
_TREE, _ARRAY = "__tree__", "__array__"


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path for a file or a folder, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield scratch
        # A machine that loses power may otherwise keep the new name without the new bytes.
        for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        scratch.replace(path)
    finally:
        remove(scratch)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1) + "\n"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


def write_tree(path: Path, tree: Any) -> None:
    """Write nested dicts and lists as an .npz, with each array under its path in the tree."""
    arrays: dict[str, Any] = {}

    def skeleton(node: Any, name: str) -> Any:
        if isinstance(node, dict):
            return {key: skeleton(value, f"{name}/{key}") for key, value in node.items()}
        if isinstance(node, list | tuple):
            return [skeleton(value, f"{name}/{index}") for index, value in enumerate(node)]
        if hasattr(node, "shape"):
            arrays[name[1:]] = np.asarray(node)
            return {_ARRAY: name[1:]}
        return node

    arrays[_TREE] = np.array(json.dumps(skeleton(tree, "")).encode())
    with path.open("wb") as handle:
        np.savez(handle, **arrays)


def read_tree(path: Path) -> Any:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return json.loads(
                arrays[_TREE].item(),
                object_hook=lambda node: arrays[node[_ARRAY]] if _ARRAY in node else node,
            )
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
