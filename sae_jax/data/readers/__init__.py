"""Reads a named set, a path or a Python object as one checked `RawView`."""

import dataclasses
import os
import re
from pathlib import Path

import numpy as np

from sae_jax.buckets.copies import local_input
from sae_jax.data.harvested import HarvestedShards
from sae_jax.data.lazy import LazyArray, ScratchFile
from sae_jax.data.limits import reporting_damage
from sae_jax.data.readers import array_files, folders, parts, published
from sae_jax.data.readers.raw_view import TRAIN, RawView, ReadRequest
from sae_jax.data.schemas import ImageSchema
from sae_jax.data.schemas.image import resize_all, working_size
from sae_jax.data.screening import RowStats, cached, scan_rows
from sae_jax.data.source import SelectedArray, name_of
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError

_PATH_FORMS = "a table, a folder of shards or images, a CIFAR or IDX folder, or an .npz or .npy"
_DIGIT_LEVELS = 16
_SHARDS = (".npy", ".npz", ".safetensors", ".parquet", ".pq", ".arrow", ".feather", ".h5ad")
_TEXT_SHARDS = (".csv", ".tsv", ".jsonl", ".ndjson", ".xlsx")
"""These count only in a folder with no binary shards. Beside such shards, they are notes."""
_UNSUPPORTED = {
    ".h5 .hdf5 .hdf .loom .nc": ("HDF5", 'numpy.save("x.npy", h5py.File(PATH)[NAME])'),
    ".mat": ("MATLAB's format", 'numpy.save("x.npy", scipy.io.loadmat(PATH)[NAME])'),
    ".pt .pth .ckpt": ("PyTorch's format", 'numpy.save("x.npy", torch.load(PATH).float().numpy())'),
    ".pkl .pickle .joblib": (
        "a pickle, which could run any code",
        "numpy.save or frame.to_parquet",
    ),
    ".rds .rdata .rda": ("R's format", "write.csv in R"),
    ".sav .zsav": ("SPSS's format", 'pandas.read_spss(PATH).to_parquet("x.parquet")'),
    ".dta": ("Stata's format", 'pandas.read_stata(PATH).to_parquet("x.parquet")'),
    ".sas7bdat .xpt": ("SAS's format", 'pandas.read_sas(PATH).to_parquet("x.parquet")'),
    ".sqlite .sqlite3 .db .duckdb": ("a database", "its own export to CSV"),
    ".bin": ("raw binary", "numpy.save; word2vec's with save_word2vec_format(binary=False)"),
    ".nii": ("NIfTI", 'numpy.save("x.npy", nibabel.load(PATH).get_fdata())'),
    ".mtx": ("Matrix Market", 'numpy.save("x.npy", scipy.io.mmread(PATH).toarray())'),
    ".tfrecord .tfrecords": ("TFRecord", "numpy.save, or name the set as tfds:NAME"),
}


def read(data: object, request: ReadRequest) -> RawView:
    """Every example that `data` holds, at the requested image size."""
    if isinstance(data, SelectedArray):
        return _read_selected(data, request)
    name = name_of(data)
    with reporting_damage(name):
        is_named = isinstance(data, str | os.PathLike)
        view = _read_path_or_name(name, data, request) if is_named else parts.read(data, request)
        if view is None or not (len(view.x) or request.schema):
            raise UsageError(f"There are no examples in {name}. Give {_PATH_FORMS}.")
        if isinstance(view.x, np.ndarray):
            _resize(view, view.x, name, request)
        elif request.source.image_size:
            raise UsageError(f"--image_size resizes images, but {name} is rows. Omit it.")
    view.stats = _scan(view, request)
    return view


def _scan(view: RawView, request: ReadRequest) -> RowStats:
    """Checks and hashes the rows. The result is cached for rows that stay in their files."""
    x, is_unlabelled = view.x, request.purpose == "unlabelled"
    # Among activations, a NaN comes from an overflow, so it is an error and not a missing value.
    is_table = bool(view.schema and not view.schema.vector)
    allow_gaps = x.ndim == 2 and (is_table or not is_unlabelled)
    find_outliers = x.ndim == 2 and is_unlabelled
    locate = view.locate or (lambda row: (f"The {request.purpose} data", row))
    flags = dataclasses.replace(
        request.source, data="digits", data2=None, views=(), sheet=None, transform=None
    )
    found = cached(
        view.files if isinstance(x, LazyArray) else (),
        (flags, request.wanted_columns, view.schema, x.shape, x.dtype, allow_gaps, find_outliers),
        lambda: scan_rows(x, locate, allow_gaps=allow_gaps, find_outliers=find_outliers),
    )
    return RowStats(*found)


def _read_selected(data: SelectedArray, request: ReadRequest) -> RawView:
    source = dataclasses.replace(request.source, columns=(data.column,))
    view = read(data.data, request._replace(source=source))
    if getattr(view.schema, "vector", "x") != data.column:
        raise UsageError(
            f"{name_of(data)} has no vectors named {data.column!r}. "
            f"It has {listed([*dict.fromkeys(view.column_names)])}."
        )
    return view


def _read_path_or_name(name: str, data: object, request: ReadRequest) -> RawView | None:
    if data == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.round(digits.images[..., None] * (255 / _DIGIT_LEVELS)).astype(np.uint8, "C")
        return RawView(pixels, digits.target, may_have_runs=False)
    if data in published.NAMED_SETS or name.startswith("tfds:"):
        from sae_jax.data.readers import tfds

        return tfds.read(name.removeprefix("tfds:"), request)
    if not (path := local_input(name)).exists():
        raise UsageError(
            f"There is no file, folder or set named {name}. Give digits, "
            f"{', '.join(published.NAMED_SETS)}, tfds:NAME, or the path of {_PATH_FORMS}."
        )
    if path.is_dir():
        return published.read(path, request) or _read_folder(path, request)
    if suffix_of(path.name) in folders.IMAGES:
        return folders.read_images(path.parent, [(path.name,)], request)
    if published.FILE_NAMES.fullmatch(path.name):
        raise UsageError(f"{path} is one file of a set. Pass its folder, {path.parent}.")
    if path.name.lower().endswith(published.ARCHIVE_SUFFIXES):
        if view := published.read(path, request):
            return view
        raise UsageError(f"{path} has no CIFAR or IDX files. Unpack it and pass what it holds.")
    each = parts.from_named_arrays(open_file(path, request), str(path), request)
    return _join_files(each, path, [path], request)


def _join_files(
    each: list[parts.DataPart], path: Path, files: list[Path], request: ReadRequest
) -> RawView:
    view = parts.concatenate(each, str(path), request)
    in_order = [Path(part.name) for part in sorted(each, key=lambda part: part.split)]
    view.files, view.harvested = files, HarvestedShards.of(in_order, each[0].key)
    if found := view.harvested:  # One line replaces the notes on the columns that `harvest` wrote.
        view.notes = [note for note in view.notes if note != parts.SEQUENCES_NOTE]
        roles = [line for line in view.column_notes if line.startswith(("Label", "Group"))]
        where = f"Taken at {found.origin['hook']} of {found.origin['model_name']}"
        view.column_notes = [where, *(line for line in roles if line != "Group: groups")]
        if found.missing > 0:
            view.notes.append(f"{found.missing:,} shards of this harvest are not here.")
    return view


def suffix_of(name: str) -> str:
    return os.path.splitext(re.sub(r"\.(gz|bz2|zst)$", "", name.lower()))[1]


def _refuse_unsupported(path: Path) -> None:
    for suffixes, (kind, fix) in _UNSUPPORTED.items():
        if suffix_of(path.name) in suffixes.split():
            raise UsageError(
                f"{path} is {kind}, which sae-jax does not read. Convert it with {fix}."
            )


def open_file(
    path: Path, request: ReadRequest, scratch: ScratchFile | None = None
) -> dict[str, object]:
    """A file's arrays by name. A table is the one array `x`."""
    _refuse_unsupported(path)
    suffix, scratch = suffix_of(path.name), scratch or ScratchFile()
    if suffix in (".npy", ".npz"):
        return {**array_files.read_numpy(path, scratch, streams=request.streams)}
    if suffix == ".safetensors":
        return {**array_files.read_safetensors(path)}
    from sae_jax.data.readers import table_files  # Arrays need no pyarrow.

    return {"x": table_files.read(path, suffix, request, scratch)}


def _read_folder(path: Path, request: ReadRequest) -> RawView | None:
    with reporting_damage(path, ValueError, KeyError):
        found = folders.find_files(path)
    images, shards, texts = (
        [file for file in found if suffix_of(file[-1]) in suffixes]
        for suffixes in (folders.IMAGES, _SHARDS, _TEXT_SHARDS)
    )
    wants_images = request.shrink or isinstance(request.schema, ImageSchema)
    # A tie goes to the images, unless the study can read rows from their files.
    if images and (wants_images or len(images) + (not request.streams) > len(shards)):
        return folders.read_images(path, images, request)
    if not (shards := shards or texts):
        for file in found:
            _refuse_unsupported(path.joinpath(*file))
        return None
    scratch, files = ScratchFile(), [path.joinpath(*file) for file in shards]
    opened = {file: open_file(path.joinpath(*file), request, scratch) for file in shards}
    stems = {file[-1].partition(".")[0]: arrays.get("x") for file, arrays in opened.items()}
    # Files such as x_train.npy and y_train.npy are the arrays of one set, rather than shards.
    if len(stems) == len(shards) and all(map(parts.USUAL_NAMES.fullmatch, stems)):
        return _join_files(parts.from_named_arrays(stems, str(path), request), path, files, request)
    each = [
        part._replace(split=split if part.split == TRAIN else part.split, place="/".join(file))
        for file, split in zip(shards, folders.shard_splits(path, shards), strict=True)
        for part in parts.from_named_arrays(opened[file], str(path.joinpath(*file)), request)
    ]
    return _join_files(each, path, files, request)


def _resize(view: RawView, x: np.ndarray, name: str, request: ReadRequest) -> None:
    """Resizes an array of images. Image files were already resized as they were decoded."""
    size, schema = request.image_size, request.schema
    if x.ndim != 4:
        if size and request.purpose != "inputs":
            raise UsageError(f"--image_size resizes images, but {name} is a table. Omit it.")
        return
    is_kept = isinstance(schema, ImageSchema) and (
        not schema.resized or x.shape[1:] == schema.shape
    )
    shrinks = request.shrink and not (size or view.framed)
    size = working_size([x.shape[1:3]]) if shrinks else size
    if size and size != x.shape[1:3] and not is_kept:
        view.x, view.framed = resize_all(x, size, name, framed=shrinks), shrinks
    if view.framed:
        view.notes.append(
            f"The images are fitted into {view.x.shape[1]}x{view.x.shape[2]} pixels, "
            "with their proportions kept. --image_size sets another size."
        )
