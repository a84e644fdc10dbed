"""Trees of arrays in .npz files, and back into named results, with no pickle."""

import json
import typing
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from sae_jax.errors import UsageError

Tree = Any
"""Nested dicts and lists of arrays and of JSON's values, in a shape that the file decides."""
_TREE, _ARRAY = "__tree__", "__array__"


def plain(tree: object, array: Callable[[Tree], object] = np.asarray) -> Tree:
    """Turn named tuples into dicts, other tuples into lists, and arrays into NumPy's."""
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        tree = {name: value for name, value in tree._asdict().items() if value is not None}
    if isinstance(tree, typing.Mapping):
        return {key: plain(value, array) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [plain(value, array) for value in tree]
    return array(tree) if hasattr(tree, "shape") else tree


def named[T](kind: type[T], tree: Tree) -> T:
    """Undo `plain`: rebuild the named tuples that the annotations of `kind` describe."""
    return _named(kind, tree, {})


def _named(kind: object, tree: Tree, variables: dict[object, object]) -> Tree:
    """`variables` gives the type arguments of the generic named tuple that holds this value."""
    kind = variables.get(kind, kind) if isinstance(kind, TypeVar) else kind
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if tree is None:
        return None
    if origin is typing.Union:
        return _named(arguments[0], tree, variables)
    if origin is list:
        return [_named(arguments[0], item, variables) for item in tree]
    if not (isinstance(origin, type) and hasattr(origin, "_field_defaults")):
        return tree
    bound = [variables.get(argument, argument) for argument in arguments]
    variables = dict(zip(getattr(origin, "__parameters__", ()), bound, strict=False))
    hints = typing.get_type_hints(origin)
    present = {name: _named(hints[name], tree[name], variables) for name in hints if name in tree}
    return origin(**dict.fromkeys(hints) | origin._field_defaults | present)


def write_tree(path: Path, tree: object) -> None:
    """Store each array under its path in the tree, and the rest as JSON under `__tree__`."""
    arrays: dict[str, Tree] = {}

    def without_arrays(node: object, name: str) -> object:
        if isinstance(node, dict):
            return {key: without_arrays(value, f"{name}/{key}") for key, value in node.items()}
        if isinstance(node, list):
            return [without_arrays(value, f"{name}/{index}") for index, value in enumerate(node)]
        if hasattr(node, "shape"):
            arrays[name[1:]] = node
            return {_ARRAY: name[1:]}
        return node

    # `savez` converts arrays one at a time, so those on a device are never all on the host.
    structure = without_arrays(plain(tree, lambda array: array), "")
    arrays[_TREE] = np.array(json.dumps(structure).encode())
    with path.open("wb") as handle:
        np.savez(handle, **arrays)


def read_tree(path: Path) -> Tree:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return json.loads(
                arrays[_TREE].item(),
                object_hook=lambda node: arrays[node[_ARRAY]] if _ARRAY in node else node,
            )
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError, FileNotFoundError) as error:
        raise UsageError(
            f"{path} is damaged: {error}. The command that made the run mends it."
        ) from None
