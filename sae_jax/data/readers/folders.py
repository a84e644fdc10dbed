"""Finds the examples in a folder, and the splits and classes that their paths give."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sae_jax.data.readers.raw_view import (
    SPLIT_NAMES,
    TEST,
    TRAIN,
    RawView,
    ReadRequest,
    split_in_name,
)
from sae_jax.errors import UsageError

_TIFF = (".tif", ".tiff")
IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", *_TIFF, ".webp", ".pgm", ".ppm")
_UNLABELLED_FOLDERS = ("unlabelled", "unlabeled")
PathParts = tuple[str, ...]
"""The components of a file's path below the folder."""


def find_files(folder: Path, above: tuple[Path, ...] = ()) -> list[PathParts]:
    """The files at any depth, through links, without hidden ones and what programs leave behind."""
    if (real := folder.resolve()) in above:  # A link back to a parent would never end.
        return []
    entries = {entry.name: entry for entry in os.scandir(folder)}
    if {"config.json", "stages"} <= entries.keys():  # A run's folder holds no examples.
        return []
    if "state.json" in entries:  # It lists the files of a `datasets` folder, without its caches.
        state = json.loads((folder / "state.json").read_bytes())
        if isinstance(state, dict) and "_data_files" in state:
            return [(Path(file["filename"]).name,) for file in state["_data_files"]]
    found: list[PathParts] = []
    for name, entry in sorted(entries.items()):
        if name.startswith((".", "~$")) or name == "__MACOSX":
            continue
        if entry.is_dir():
            found += [(name, *parts) for parts in find_files(Path(entry.path), (*above, real))]
        elif entry.is_symlink() and split_in_name(name) is not None and not entry.is_file():
            raise UsageError(f"{entry.path} is a link to nothing. Mount its disk, or remove it.")
        else:
            found.append((name,))
    return found


def shard_splits(folder: Path, shards: Sequence[PathParts]) -> list[int]:
    """Returns each shard's split. A "train" in every path does not count if other words differ."""
    marks = [{split_in_name(name) for name in parts} - {None} for parts in shards]
    if len(set(map(frozenset, marks))) > 1 and all(TRAIN in found for found in marks):
        marks = [found - {TRAIN} for found in marks]  # As in training_data/test/.
    for parts, found in zip(shards, marks, strict=True):
        if len(found) > 1:
            exact = {SPLIT_NAMES[name.lower()] for name in parts if name.lower() in SPLIT_NAMES}
            if len(exact) != 1:
                raise UsageError(f"{folder.joinpath(*parts)} is named for two splits. Rename it.")
            found &= exact
    return [next(iter(found), None) or TRAIN for found in marks]


def read_images(root: Path, found: list[PathParts], request: ReadRequest) -> RawView:
    from sae_jax.data.readers.pixels import decode_all

    places, notes = splits_and_classes(found), []
    strays = [parts for parts in found if parts not in places]
    if request.purpose == "inputs":
        places |= dict.fromkeys(strays, (TRAIN, ""))
    elif strays:
        example = f"{len(strays):,}, such as {'/'.join(strays[0])}"
        notes.append(f"Images outside the class folders ({example}) are left out.")
    found = sorted(places, key=lambda parts: (places[parts][0], "/".join(parts)))
    splits, labels = map(np.array, zip(*(places[parts] for parts in found), strict=True))
    files = [os.path.join(root, *parts) for parts in found]
    x, framed = decode_all(lambda: ((f, Path(f)) for f in files), len(files), root, request)
    y = labels if (labels != "").any() else None
    return RawView(x, y, splits, np.array(files), "file", notes=notes, framed=framed)


def _split_folders(found: list[PathParts]) -> tuple[int, dict[str, int | None]]:
    """Returns the depth at which folders name splits, and the split of each folder there."""
    for depth in range(max(map(len, found)) - 1):
        names = {parts[depth] for parts in found if len(parts) > depth + 1}
        marks = {name: split_in_name(name) for name in names}
        if None in marks.values() or len(set(marks.values())) < 2:  # As the class "test_tube".
            marks = {name: SPLIT_NAMES.get(name.lower()) for name in names}
        # A class may be called "train" too, as in a set of vehicles; it would hold no folders.
        is_nested = any(len(p) > depth + 2 and marks[p[depth]] == TRAIN for p in found)
        kinds = set(marks.values())
        is_whole = (None not in kinds or is_nested) and (not depth or len(kinds - {None}) > 1)
        if TRAIN in kinds and (TEST in kinds or is_whole):
            return depth, marks
    return 0, {}


def splits_and_classes(found: list[PathParts]) -> dict[PathParts, tuple[int, str]]:
    """The split and class of each image that belongs to the set. An empty class is no label."""
    depth, marks = _split_folders(found)
    places, loose = {}, []
    for parts in found:
        is_whole = not marks or parts[0].lower() in _UNLABELLED_FOLDERS
        split = TRAIN if is_whole else marks.get(parts[depth]) if len(parts) > depth else None
        folders = parts[:-1] if is_whole else (*parts[depth + 1 : -1], *parts[:depth])
        # An archive unpacked into a folder of its name repeats that name.
        folders = tuple(name for name in folders if is_whole or marks.get(name) is None)
        if split is not None and folders:
            places[parts] = split, "" if folders[0].lower() in _UNLABELLED_FOLDERS else folders[0]
        elif split is not None:
            loose.append((parts, split))
    with_classes = {split for split, label in places.values() if label}
    return places | {parts: (split, "") for parts, split in loose if split not in with_classes}
