"""A folder of image files: which are examples, and their classes and splits."""

import os
from pathlib import Path

import numpy as np

from sae_jax.data.forms.contents import SPLIT_NAMES, TEST, TRAIN, Contents, Request

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".pgm", ".ppm"),
)
_UNLABELLED_FOLDERS = ("unlabelled", "unlabeled")
_Parts = tuple[str, ...]


def read(path: Path, request: Request) -> Contents | None:
    """The images under a folder, or one image file; None if there are none."""
    from sae_jax.data.forms.images.pixels import decode_all

    root = path if path.is_dir() else path.parent
    found: list[_Parts] = _find_images(path) if path.is_dir() else [(path.name,)]
    if not found:
        return None
    places, notes = _place(found), []
    strays = [parts for parts in found if parts not in places]
    if request.purpose == "inputs":
        places |= dict.fromkeys(strays, (TRAIN, ""))
    elif strays:
        example = f"{len(strays):,}, such as {'/'.join(strays[0])}"
        notes.append(f"Images outside the class folders ({example}) are left out.")
    found = sorted(places, key=lambda parts: (places[parts][0], "/".join(parts)))
    splits, labels = map(np.array, zip(*(places[parts] for parts in found), strict=True))
    files = [os.path.join(root, *parts) for parts in found]
    x, framed = decode_all(lambda: ((f, Path(f)) for f in files), len(files), path, request)
    y, sizes = labels if (labels != "").any() else None, np.bincount(splits, minlength=3).tolist()
    return Contents(x, y, sizes, np.array(files), "file", notes=notes, framed=framed)


def _find_images(folder: Path, above: tuple[Path, ...] = ()) -> list[_Parts]:
    """The path of each image below `folder`, without hidden files and archive tools' litter."""
    if (real := folder.resolve()) in above:  # A link back to a parent would never end.
        return []
    found: list[_Parts] = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            found += [(entry.name, *p) for p in _find_images(Path(entry.path), (*above, real))]
        elif entry.name.lower().endswith(SUFFIXES):
            found.append((entry.name,))
    return found


def _place(found: list[_Parts]) -> dict[_Parts, tuple[int, str]]:
    """The split and class of each image that belongs to the set. An empty class is no label."""
    top = {SPLIT_NAMES.get(parts[0].lower()) for parts in found if len(parts) > 1}
    # A class may be called "train" too, as in a set of vehicles; it would hold no folders.
    is_nested = any(len(p) > 2 and SPLIT_NAMES.get(p[0].lower()) == TRAIN for p in found)
    has_splits = TRAIN in top and (TEST in top or None not in top or is_nested)
    places, loose = {}, []
    for parts in found:
        is_whole = not has_splits or parts[0].lower() in _UNLABELLED_FOLDERS
        split, rest = (TRAIN, parts) if is_whole else (SPLIT_NAMES.get(parts[0].lower()), parts[1:])
        if split is not None and len(rest) > 1:
            places[parts] = split, "" if rest[0].lower() in _UNLABELLED_FOLDERS else rest[0]
        elif split is not None:
            loose.append((parts, split))
    with_classes = {split for split, label in places.values() if label}
    return places | {parts: (split, "") for parts, split in loose if split not in with_classes}
