"""NumPy's .npz and .npy files, read without pickle and without a second copy."""

import functools
import math
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from sae_jax.data.bundles import Member, file_member
from sae_jax.data.contents import Contents, Request
from sae_jax.data.examples import as_examples, example_layout
from sae_jax.data.limits import allocate, check_size, row_blocks
from sae_jax.data.streams import read_exactly
from sae_jax.errors import UsageError

_SPLIT_SUFFIXES = {"train": ("_train", ""), "validation": ("_val",), "test": ("_test",)}


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


def read_npy(path: Path, request: Request) -> Contents:
    return Contents(_read_examples([file_member(path)], path, request)[0])


def read_npz(path: Path, request: Request) -> Contents:
    with zipfile.ZipFile(path) as archive:
        members = {
            info.filename.removesuffix(".npy").lower(): Member(
                f"{info.filename.removesuffix('.npy')} in {path}",
                info.file_size,
                functools.partial(archive.open, info),
            )
            for info in archive.infolist()
        }
        suffixes = {}
        for split, options in _SPLIT_SUFFIXES.items():
            if present := [suffix for suffix in options if f"x{suffix}" in members]:
                suffixes[split] = present[0]
        if not suffixes or ("train" not in suffixes and request.purpose != "inputs"):
            raise UsageError(
                f"{path} holds {', '.join(members) or 'nothing'}. Name its arrays x and y, or "
                "x_train and y_train with an optional x_test and y_test."
            )
        x, counts = _read_examples([members[f"x{s}"] for s in suffixes.values()], path, request)
        sizes = dict(zip(suffixes, counts, strict=True))

        y = None
        targets = [f"y{suffix}" for suffix in suffixes.values()]
        if request.purpose != "inputs" and any(name in members for name in targets):
            if missing := [name for name in targets if name not in members]:
                raise UsageError(f"{path} has x{missing[0][1:]} but no {missing[0]}. Add it.")
            y = _read_targets([members[name] for name in targets], counts, path)
    return Contents(x, y, sizes.get("validation", 0), sizes.get("test", 0))


def _read_examples(
    members: list[Member], path: Path, request: Request
) -> tuple[np.ndarray, list[int]]:
    """The arrays end to end in the convention of `as_examples`, and the length of each."""
    layouts = []
    for member in members:
        with member.open() as stream:
            shape, _, dtype = _read_header(stream, member)
        if len(shape) == 1 and request.second_view:
            shape = (*shape, 1)
        try:
            layouts.append(example_layout(shape, dtype))
        except UsageError as error:
            raise UsageError(f"{member.path}: {error}") from error
    (first_shape, first_dtype), counts = layouts[0], [shape[0] for shape, _ in layouts]
    for member, (shape, dtype) in zip(members, layouts, strict=True):
        if shape[1:] != first_shape[1:] or (dtype == np.uint8) != (first_dtype == np.uint8):
            raise UsageError(
                f"{member.path} has examples of shape {shape[1:]} and type {dtype}, against "
                f"{first_shape[1:]} and {first_dtype} before it. Save every split alike."
            )

    x = allocate((sum(counts), *first_shape[1:]), first_dtype, path)
    for member, part in zip(members, np.split(x, np.cumsum(counts)[:-1]), strict=True):
        with member.open() as stream:
            header = _read_header(stream, member)
            # Rows of a Fortran-ordered array are not consecutive in the file.
            for block in [part] if header.fortran_order else row_blocks(part):
                shape = (len(block), *(header.shape[1:] or (1,)))
                block[...] = as_examples(_read_values(stream, header._replace(shape=shape)))
    return x, counts


def _read_targets(members: list[Member], counts: list[int], path: Path) -> np.ndarray:
    parts = []
    for member, count in zip(members, counts, strict=True):
        with member.open() as stream:
            header = _read_header(stream, member)
            if header.shape[:1] != (count,):
                raise UsageError(
                    f"{member.path} has shape {header.shape}, but its x has {count:,} rows. "
                    "The row counts must match, with row i of each describing the same example."
                )
            parts.append(_read_values(stream, header))
    if len({(part.shape[1:], part.dtype.kind in "SU") for part in parts}) > 1:
        raise UsageError(f"The y arrays of {path} differ in shape or type. Save them alike.")
    return np.ascontiguousarray(np.concatenate(parts))


def _read_header(stream: IO[bytes], member: Member) -> _Header:
    npy = np.lib.format
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        header = _Header(*parse(stream))
    except ValueError as error:
        raise UsageError(
            f"{member.path} is not a NumPy array, or is truncated. Write it with numpy.save."
        ) from error
    if header.dtype.hasobject:
        raise UsageError(
            f"{member.path} holds pickled Python objects, and loading a pickle can run any code. "
            "Save it as numbers or text, with astype(float) or astype(str)."
        )
    check_size(math.prod(header.shape) * header.dtype.itemsize, member.path)
    return header


def _read_values(stream: IO[bytes], header: _Header) -> np.ndarray:
    data = read_exactly(stream, math.prod(header.shape) * header.dtype.itemsize)
    values = np.frombuffer(data, header.dtype)
    return values.reshape(header.shape, order="F" if header.fortran_order else "C")
