"""Finds the arrays in .npy, .npz and .safetensors files, without loading them."""

import json
import struct
import zipfile
from pathlib import Path
from typing import IO

import ml_dtypes
import numpy as np

from sae_jax.data.lazy import LazyArray, ScratchFile, stored
from sae_jax.data.limits import check_size, reporting_damage

_PIECE_BYTES = 2**24
_SAFETENSORS_KINDS = {"BF16": "bfloat16", "BOOL": "bool"} | {
    f"{letter}{bits}": f"{name}{bits}"
    for letter, name in (("F", "float"), ("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}


def _npy(path: Path, file: IO[bytes], scratch: ScratchFile, start: int | None) -> LazyArray:
    """Opens one .npy stream. `start` is its offset in `path`, or None if it is compressed there."""
    form = np.lib.format
    is_first_version = form.read_magic(file)[0] == 1
    read = form.read_array_header_1_0 if is_first_version else form.read_array_header_2_0
    shape, by_column, dtype = read(file)
    # NumPy has no name for bfloat16, and saves it as two raw bytes.
    shape, dtype = shape or (1,), np.dtype(ml_dtypes.bfloat16) if dtype == "V2" else dtype
    if start is None:
        array = scratch.add(path, iter(lambda: file.read(_PIECE_BYTES), b""), shape, dtype)
    else:
        array = stored(path, start + file.tell(), shape, dtype)
    if not by_column or dtype.hasobject:
        return array
    return scratch.keep(path, np.asarray(array.reshape(*shape[::-1])).T)


def read_numpy(path: Path, scratch: ScratchFile, *, streams: bool) -> dict[str, LazyArray]:
    with reporting_damage(path, ValueError), path.open("rb") as file:
        if path.suffix.lower() == ".npy":
            return {"x": _npy(path, file, scratch, 0)}
        with zipfile.ZipFile(path) as archive:
            arrays, entries = {}, archive.infolist()
            check_size(sum(entry.file_size for entry in entries) * (not streams), path)
            for entry in entries:
                # A member follows its 30-byte header, whose end gives two more lengths.
                file.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                with archive.open(entry) as member:
                    is_plain = entry.compress_type == zipfile.ZIP_STORED
                    array = _npy(path, member, scratch, start if is_plain else None)
                    while member.read(2**20):  # Reaching the end verifies its checksum.
                        pass
                arrays[entry.filename.removesuffix(".npy")] = array
            return arrays


def read_safetensors(path: Path) -> dict[str, LazyArray]:
    import safetensors

    # The library checks the header, but does not say where a tensor starts.
    with (
        reporting_damage(path, safetensors.SafetensorError),
        safetensors.safe_open(path, "numpy") as checked,
        path.open("rb") as file,
    ):
        (length,) = struct.unpack("<Q", file.read(8))
        header, names, arrays = json.loads(file.read(length)), checked.keys(), {}
        for name in names:
            if kind := _SAFETENSORS_KINDS.get((entry := header[name])["dtype"]):
                start, shape = 8 + length + entry["data_offsets"][0], tuple(entry["shape"]) or (1,)
                arrays[name] = stored(path, start, shape, np.dtype(kind))
        return arrays
