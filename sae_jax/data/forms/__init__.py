"""Chooses the reader for a name, a path, or data in memory."""

import os
from pathlib import Path

import numpy as np

from sae_jax.buckets.inputs import local_input
from sae_jax.data import framing
from sae_jax.data.examples import check_finite
from sae_jax.data.forms import arrays, images, published
from sae_jax.data.forms.contents import Contents, Request
from sae_jax.data.limits import reporting_damage
from sae_jax.data.schemas import ImageSchema
from sae_jax.data.source import name_of
from sae_jax.errors import UsageError

_PATH_FORMS = "a table, a folder of images, a CIFAR or IDX folder or archive, or an .npz or .npy"
_DIGIT_LEVELS = 16


def read(data: object, request: Request) -> Contents:
    """Every example that `data` holds, at the requested image size."""
    name = name_of(data)
    with reporting_damage(name):
        is_named = isinstance(data, str | os.PathLike)
        contents = _read_named(name, data, request) if is_named else arrays.read(data, request)
        if contents is None or not (len(contents.x) or request.schema):
            raise UsageError(f"There are no examples in {name}. Give {_PATH_FORMS}.")
        if contents.table is None:
            check_finite(contents.x, name if is_named else f"The {request.purpose} data")
        contents.x = _resized(contents.x, name, request)
        _shrink(contents, name, request)
    return contents


def _read_named(name: str, data: object, request: Request) -> Contents | None:
    if data == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.round(digits.images[..., None] * (255 / _DIGIT_LEVELS)).astype(np.uint8, "C")
        return Contents(pixels, digits.target, may_have_runs=False)
    if data in published.NAMED_SETS or name.startswith("tfds:"):
        from sae_jax.data.forms import tfds

        return tfds.read(name.removeprefix("tfds:"), request)
    if not (path := local_input(name)).exists():
        raise UsageError(
            f"There is no file, folder or set named {name}. Give digits, "
            f"{', '.join(published.NAMED_SETS)}, tfds:NAME, or the path of {_PATH_FORMS}."
        )
    if path.is_dir():
        return published.read(path, request) or images.read(path, request)
    return _read_file(path, request)


def _read_file(path: Path, request: Request) -> Contents | None:
    name = path.name.lower()
    if name.endswith((".npz", ".npy")):
        return arrays.read_file(path, request)
    if name.endswith(images.SUFFIXES):
        return images.read(path, request)
    if published.FILE_NAMES.fullmatch(path.name):
        raise UsageError(f"{path} is one file of a set. Pass its folder, {path.parent}.")
    if name.endswith(published.ARCHIVE_SUFFIXES):
        if contents := published.read(path, request):
            return contents
        raise UsageError(f"{path} has no CIFAR or IDX files. Unpack it and pass what it holds.")
    if name.endswith((".xlsx", ".xls", ".ods", ".json", ".jsonl")):
        raise UsageError(f'{path} cannot be read. Save its table as "CSV UTF-8" and pass that.')
    from sae_jax.data.forms import tables

    return tables.read_file(path, request)


def _resized(x: np.ndarray, name: str, request: Request) -> np.ndarray:
    size, schema = request.image_size, request.schema
    if size and x.ndim != 4 and request.purpose != "inputs":
        raise UsageError(f"--image_size resizes images, but {name} is a table. Omit it.")
    if isinstance(schema, ImageSchema) and (not schema.resized or x.shape[1:] == schema.shape):
        return x
    if size is None or x.ndim != 4 or x.shape[1:3] == size:
        return x
    return framing.resize_all(x, size, name)


def _shrink(contents: Contents, name: str, request: Request) -> None:
    """Image files were shrunk as they were decoded, and arrays are now."""
    x, is_wanted = contents.x, request.source.shrink and not request.image_size
    if is_wanted and x.ndim == 4 and not contents.framed:
        size = framing.working_size([x.shape[1:3]])
        if size != x.shape[1:3]:
            contents.x, contents.framed = framing.resize_all(x, size, name, framed=True), True
    if contents.framed:
        contents.notes.append(framing.note(contents.x.shape[1:3]))
