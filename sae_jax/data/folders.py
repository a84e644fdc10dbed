"""A folder of image files: which are examples, and their classes and splits."""

import os
from pathlib import Path

import numpy as np

from sae_jax.data.contents import Contents, Request
from sae_jax.errors import UsageError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".pgm", ".ppm"),
)
_TRAIN, _VALIDATION, _TEST = range(3)
_SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), _TRAIN),
    **dict.fromkeys(("val", "valid", "validation"), _VALIDATION),
    **dict.fromkeys(("test", "testing"), _TEST),
}
_UNLABELLED_FOLDERS = ("unlabelled", "unlabeled")

_Parts = tuple[str, ...]


def read(path: Path, request: Request) -> Contents | None:
    """The images under a folder, or one image file; None if there are none."""
    from sae_jax.data import images

    root = path if path.is_dir() else path.parent
    found: list[_Parts] = _find_images(path) if path.is_dir() else [(path.name,)]
    if not found:
        return None
    places = _place(found)
    notes = []
    if request.purpose != "inputs" and (strays := [p for p in found if p not in places]):
        found = list(places)
        notes.append(
            f"Images outside the class folders ({len(strays):,}, such as {'/'.join(strays[0])}) "
            "are left out."
        )
    splits = {parts: places.get(parts, (_TRAIN, ""))[0] for parts in found}
    found.sort(key=lambda parts: (splits[parts], "/".join(parts)))
    labels = np.array([places.get(parts, (_TRAIN, ""))[1] for parts in found])
    if request.purpose == "labelled" and (labels == "").all():
        raise UsageError(f"{path} has no class folders. Arrange the images as CLASS/NAME.png.")

    files = [os.path.join(root, *parts) for parts in found]
    x = images.decode_all(((file, Path(file)) for file in files), len(files), path, request)
    sizes = np.bincount(list(splits.values()), minlength=3).tolist()
    return Contents(x, labels, sizes[_VALIDATION], sizes[_TEST], files=files, notes=notes)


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
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            found.append((entry.name,))
    return found


def _place(found: list[_Parts]) -> dict[_Parts, tuple[int, str]]:
    """The split and class of each image that belongs to the set. An empty class is no label."""
    top = {_SPLIT_FOLDERS.get(parts[0].lower()) for parts in found if len(parts) > 1}
    # A class may be called "train" too, as in a set of vehicles; it would hold no folders.
    has_splits = _TRAIN in top and (
        _TEST in top
        or None not in top
        or any(len(p) > 2 and _SPLIT_FOLDERS.get(p[0].lower()) == _TRAIN for p in found)
    )
    inside: dict[_Parts, tuple[int, _Parts]] = {}
    for parts in found:
        if not has_splits or parts[0].lower() in _UNLABELLED_FOLDERS:
            inside[parts] = _TRAIN, parts
        elif parts[0].lower() in _SPLIT_FOLDERS:
            inside[parts] = _SPLIT_FOLDERS[parts[0].lower()], parts[1:]
    classes = {
        parts: "" if len(rest) == 1 or rest[0].lower() in _UNLABELLED_FOLDERS else rest[0]
        for parts, (_, rest) in inside.items()
    }
    with_classes = {split for parts, (split, _) in inside.items() if classes[parts]}
    return {
        parts: (split, classes[parts])
        for parts, (split, rest) in inside.items()
        if len(rest) > 1 or split not in with_classes
    }
