"""Chooses the reader for a name or a path."""

from pathlib import Path

from sae_jax.data import arrays, digits, folders, publishers, tables
from sae_jax.data.bundles import ARCHIVE_SUFFIXES
from sae_jax.data.contents import Contents, Request
from sae_jax.data.streams import reporting_damage
from sae_jax.errors import UsageError

_PATH_FORMS = "a folder of images, a CIFAR or IDX folder or archive, or an .npz, .npy or .csv file"


def read(name: str, request: Request) -> Contents:
    """Every example that `name` holds, at the requested image size."""
    is_table = name.lower().endswith(tables.SUFFIXES)
    if request.label is not None and not (is_table or request.second_view):
        raise UsageError(f"--label names a column of a CSV file, and {name} is not one. Omit it.")
    try:
        with reporting_damage(name):
            return _resize(_read_form(name, request), name, request)
    except MemoryError as error:
        raise UsageError(
            f"{name} does not fit in this machine's memory. Use fewer or smaller examples."
        ) from error


def _read_form(name: str, request: Request) -> Contents:
    if name == "digits":
        return digits.read()
    if name in publishers.NAMED_SETS or name.startswith("tfds:"):
        return _read_named(name.removeprefix("tfds:"), request)
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(
            f"There is no file, folder or set named {name}. Give digits, "
            f"{', '.join(publishers.NAMED_SETS)}, tfds:NAME, or the path of {_PATH_FORMS}."
        )
    contents = _read_folder(path, request) if path.is_dir() else _read_file(path, request)
    if contents is None or not len(contents.x):
        raise UsageError(f"{path} holds no examples in a known form. Give {_PATH_FORMS}.")
    return contents


def _read_named(name: str, request: Request) -> Contents:
    try:
        from sae_jax.data import catalogue
    except ImportError as error:
        raise UsageError(
            f"{name} comes through tfds, which cannot be imported ({error}). Run "
            "`pip install tensorflow-datasets`, or pass a local copy with --data=PATH."
        ) from error
    return catalogue.read(name, request)


def _read_folder(path: Path, request: Request) -> Contents | None:
    return publishers.read(path, request) or folders.read(path, request)


def _read_file(path: Path, request: Request) -> Contents | None:
    name = path.name.lower()
    if name.endswith(".npz"):
        return arrays.read_npz(path, request)
    if name.endswith(".npy"):
        return arrays.read_npy(path, request)
    if publishers.is_one_file_of_a_set(path):
        raise UsageError(f"{path} is one file of a set. Pass its folder, {path.parent}.")
    if name.endswith(tables.SUFFIXES):
        return tables.read(path, request)
    if name.endswith(folders.IMAGE_SUFFIXES):
        return folders.read(path, request)
    if name.endswith(ARCHIVE_SUFFIXES):
        if contents := publishers.read(path, request):
            return contents
        raise UsageError(f"{path} has no CIFAR or IDX files. Unpack it and pass the folder.")
    if name.endswith((".xlsx", ".xls", ".ods")):
        raise UsageError(f'{path} is a workbook. Save its sheet as "CSV UTF-8" and pass that.')
    return None


def _resize(contents: Contents, name: str, request: Request) -> Contents:
    if request.image_size is None:
        return contents
    if contents.x.ndim != 4:
        if request.purpose == "inputs":
            return contents
        raise UsageError(f"--image_size resizes images, but {name} is a table. Omit it.")
    contents.reading["resized"] = True
    height, width = request.image_size
    fitting = [(height, width), (height, width // 2)][: 1 + bool(request.trained.get("halves"))]
    if contents.x.shape[1:3] not in fitting:
        from sae_jax.data import images

        contents.x = images.resize_all(contents.x, request.image_size, name)
    return contents
