"""Find the rows in each kind of shard, without loading them."""

import functools
import json
import math
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors

from sae_jax.streaming.extents import Extent, Spill, UnchangedFile

Column = npt.NDArray[np.generic]
_PIECE_BYTES = 2**24
_MOST_LOADED_VALUES = 2**26
_PARQUET_ROWS = 256
_SAFETENSORS_FLOATS = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16}
_SPLIT_KEYS = {"x_train": "train", "x_val": "validation", "x_test": "test"}


class Shard(NamedTuple):
    """One array or column of a file. A record is one row, or one sequence of rows."""

    path: Path
    extents: Sequence[Extent]
    records: int
    columns: Mapping[str, Callable[[], Column]]
    """Whatever else the file says about each record, such as its id; read on demand."""
    split: str = "train"

    @property
    def rows(self) -> int:
        return sum(extent.rows for extent in self.extents)


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    fortran: bool = False

    @property
    def holds_rows(self) -> bool:
        return len(self.shape) >= 2 and (self.dtype.kind == "f" or self.dtype == ml_dtypes.bfloat16)

    @property
    def needs_streaming(self) -> bool:
        if not self.holds_rows or self.fortran or len(self.shape) > 3:
            return False
        if len(self.shape) == 3:  # Square records are gray images, and others are sequences.
            return self.shape[1] != self.shape[2] or self.dtype.kind != "f"
        return self.dtype.kind != "f" or math.prod(self.shape) > _MOST_LOADED_VALUES

    def extent(self, file: UnchangedFile | Spill, offset: int) -> Extent:
        if not self.holds_rows:
            raise ValueError(f"it holds {self.dtype} of shape {self.shape}, not rows of floats")
        if self.fortran:
            raise ValueError("it is stored column by column; save np.ascontiguousarray of it")
        return Extent(file, offset, math.prod(self.shape[:-1]), self.shape[-1], self.dtype)


def _chosen(candidates: Sequence[str], wanted: str | None) -> str:
    if wanted in candidates or (wanted is None and len(candidates) == 1):
        return wanted or candidates[0]
    if wanted is None and "x" in candidates:
        return "x"
    if not candidates:
        raise ValueError("it holds no rows of floats")
    raise ValueError(f"its rows of floats are in {', '.join(candidates)}; name one with --columns")


def _npy_header(handle: IO[bytes]) -> _Array:
    major, _ = np.lib.format.read_magic(handle)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, fortran, dtype = read(handle)
    # NumPy has no name for bfloat16, and saves it as two raw bytes.
    return _Array(shape, np.dtype(ml_dtypes.bfloat16) if dtype == "V2" else dtype, fortran)


def npy(path: Path, _wanted: str | None, _spill: Spill) -> list[Shard]:
    with path.open("rb") as handle:
        array = _npy_header(handle)
        return [Shard(path, [array.extent(UnchangedFile(path), handle.tell())], array.shape[0], {})]


def _npz_column(path: Path, key: str) -> Column:
    with np.load(path, allow_pickle=False) as arrays:
        return np.asarray(arrays[key])


def _npz_extent(path: Path, archive: zipfile.ZipFile, key: str, spill: Spill) -> Extent:
    entry = archive.getinfo(f"{key}.npy")
    with archive.open(entry) as member:
        array = _npy_header(member)
        if entry.compress_type != zipfile.ZIP_STORED:
            return array.extent(spill, spill.append(iter(lambda: member.read(_PIECE_BYTES), b"")))
        with path.open("rb") as handle:
            # A member follows its 30-byte header, whose end gives the lengths of two more fields.
            handle.seek(entry.header_offset + 26)
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", handle.read(4)))
        return array.extent(UnchangedFile(path), start + member.tell())


def _npz_headers(archive: zipfile.ZipFile) -> dict[str, _Array]:
    arrays = {}
    for name in archive.namelist():
        with archive.open(name) as member:
            arrays[name.removesuffix(".npy")] = _npy_header(member)
    return arrays


def npz(path: Path, wanted: str | None, spill: Spill) -> list[Shard]:
    with zipfile.ZipFile(path) as archive:
        arrays = _npz_headers(archive)
        keys = [key for key in _SPLIT_KEYS if key in arrays]
        if wanted or "x_train" not in keys:
            keys = [_chosen([key for key, array in arrays.items() if array.holds_rows], wanted)]
        shards = []
        for key in keys:
            ending, records = key[1:] if key in _SPLIT_KEYS else "", arrays[key].shape[0]
            columns = {
                name.removesuffix(ending): functools.partial(_npz_column, path, name)
                for name, array in arrays.items()
                if array.shape == (records,) and name.endswith(ending)
            }
            split = _SPLIT_KEYS[key] if len(keys) > 1 else "train"
            extents = [_npz_extent(path, archive, key, spill)]
            shards.append(Shard(path, extents, records, columns, split))
        return shards


def _tensor_column(path: Path, key: str) -> Column:
    with safetensors.safe_open(path, "numpy") as tensors:
        return np.asarray(tensors.get_tensor(key))


def tensors(path: Path, wanted: str | None, _spill: Spill) -> list[Shard]:
    # The library checks the header, but does not say where a tensor starts.
    with safetensors.safe_open(path, "numpy") as checked, path.open("rb") as handle:
        (length,) = struct.unpack("<Q", handle.read(8))
        header = json.loads(handle.read(length))
        entries = {key: header[key] for key in checked.keys()}  # noqa: SIM118
    arrays = {
        key: _Array(tuple(entry["shape"]), np.dtype(_SAFETENSORS_FLOATS.get(entry["dtype"], "i8")))
        for key, entry in entries.items()
    }
    key = _chosen([key for key, array in arrays.items() if array.holds_rows], wanted)
    extent = arrays[key].extent(UnchangedFile(path), 8 + length + entries[key]["data_offsets"][0])
    records = arrays[key].shape[0]
    columns = {
        name: functools.partial(_tensor_column, path, name)
        for name, array in arrays.items()
        if array.shape == (records,)
    }
    return [Shard(path, [extent], records, columns)]


def _innermost(kind: pa.DataType) -> pa.DataType | None:
    """The type at the bottom of a list type, or None for any other type."""
    kind = getattr(kind, "storage_type", kind)
    if not kind.num_fields or not hasattr(kind, "value_type"):
        return None
    return _innermost(kind.value_type) or kind.value_type


def float_lists(schema: pa.Schema) -> list[str]:
    """The columns that hold lists of floats, or lists of such lists."""
    kinds = {field.name: _innermost(field.type) for field in schema}
    return [name for name, kind in kinds.items() if kind and pa.types.is_floating(kind)]


def _flat(lists: pa.Array) -> tuple[pa.Array, _Array]:
    values, shape = getattr(lists, "storage", lists), [len(lists)]
    while not values.null_count and _innermost(values.type):
        if len(lengths := values.value_lengths().unique()) > 1:
            raise ValueError(f"its lists differ in length: {lengths[0]} and {lengths[1]}")
        values, shape = values.flatten(), [*shape, lengths[0].as_py()]
    if values.null_count:
        raise ValueError("some of its values are missing")
    return values, _Array(tuple(shape), np.dtype(f"f{values.type.byte_width}"))


def _table_shard(
    path: Path,
    schema: pa.Schema,
    batches: Callable[[str], Iterator[pa.Array]],
    wanted: str | None,
    spill: Spill,
    mapped: range = range(0),
) -> list[Shard]:
    """Values at the `mapped` addresses are the file's own bytes, and are read in place."""
    extents, records, file = [], 0, UnchangedFile(path)
    for lists in filter(len, batches(_chosen(float_lists(schema), wanted))):
        values, array = _flat(lists)
        raw = values.to_numpy().view(np.uint8)
        if raw.ctypes.data in mapped:
            extents.append(array.extent(file, raw.ctypes.data - mapped.start))
        else:
            extents.append(array.extent(spill, spill.append([raw.data])))
        records += len(lists)

    def column(name: str) -> Column:
        return np.concatenate([part.to_numpy(zero_copy_only=False) for part in batches(name)])

    plain = [field.name for field in schema if not _innermost(field.type)]
    return [Shard(path, extents, records, {n: functools.partial(column, n) for n in plain})]


def parquet(path: Path, wanted: str | None, spill: Spill) -> list[Shard]:
    def batches(name: str) -> Iterator[pa.Array]:
        with pq.ParquetFile(path, buffer_size=_PIECE_BYTES, pre_buffer=False) as file:
            for batch in file.iter_batches(_PARQUET_ROWS, columns=[name]):
                yield batch.column(0)

    return _table_shard(path, pq.read_schema(path), batches, wanted, spill)


def arrow_batches(whole: pa.Buffer) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Hugging Face's `datasets` writes Arrow's stream form, and most others its file form."""
    if whole[:6].to_pybytes() != b"ARROW1":
        stream = pa.ipc.open_stream(whole)
        return stream.schema, iter(stream)
    file = pa.ipc.open_file(whole)
    return file.schema, map(file.get_batch, range(file.num_record_batches))


def map_file(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def arrow(path: Path, wanted: str | None, spill: Spill) -> list[Shard]:
    whole = map_file(path)
    first_pass = [whole]

    def batches(name: str) -> Iterator[pa.Array]:
        # The map is let go after the first pass, or its pages would stay resident.
        for batch in arrow_batches(first_pass.pop() if first_pass else map_file(path))[1]:
            yield batch.column(name)

    mapped = range(whole.address, whole.address + whole.size)
    return _table_shard(path, arrow_batches(whole)[0], batches, wanted, spill, mapped)


def needs_streaming(path: Path) -> bool:
    """Whether one file holds rows that are too many for, or foreign to, the readers of `data`."""
    read = FORMATS[path.suffix.lower()]
    if read is tensors:
        return True
    if read in (parquet, arrow):
        schema = pq.read_schema(path) if read is parquet else arrow_batches(map_file(path))[0]
        return bool(float_lists(schema))
    with path.open("rb") as handle:
        arrays = (
            _npz_headers(zipfile.ZipFile(handle)) if read is npz else {"x": _npy_header(handle)}
        )
    return any(array.needs_streaming for array in arrays.values())


FORMATS: Mapping[str, Callable[[Path, str | None, Spill], list[Shard]]] = {
    ".npy": npy,
    ".npz": npz,
    ".safetensors": tensors,
    ".parquet": parquet,
    ".arrow": arrow,
    ".feather": arrow,
}
