"""The data of `learn`: shards that stay on disk, or whatever the other studies read."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from sae_jax.buckets.inputs import local_input
from sae_jax.data import (
    UNLABELLED,
    Dataset,
    Description,
    Inputs,
    Schema,
    Source,
    Split,
    TableSchema,
    load_unlabelled,
    read_inputs,
)
from sae_jax.data.forms.images import SUFFIXES as IMAGE_SUFFIXES
from sae_jax.data.source import name_of
from sae_jax.errors import UsageError, flag
from sae_jax.ops.random import host_generator
from sae_jax.streaming import splits
from sae_jax.streaming.blocks import Blocks
from sae_jax.streaming.formats import needs_streaming
from sae_jax.streaming.shards import ShardRows, blaming, shard_files

_HELD_VALUES, _FEWEST_HELD = 2**25, 8192
_READ_FOR_SHARDS = ("data", "columns", "id", "group")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Streamed(Dataset):
    """`train` is empty, since its rows are the `training` blocks of `shards`.

    The ids of its validation rows are their numbers in `shards`.
    """

    shards: ShardRows
    training: Blocks


def most_held(width: int) -> int:
    """How many rows to keep in memory for one purpose, such as validation."""
    return max(_FEWEST_HELD, _HELD_VALUES // width)


def _files_to_stream(path: Path) -> list[Path]:
    """Empty, if the readers of `data` are the ones for this path."""
    if not path.exists() or not (files := shard_files(path)):
        return []
    if not path.is_dir():
        with blaming(path):
            return files if needs_streaming(path) else []
    # A run that was stored among the shards holds arrays and figures of its own.
    runs = [file.parent for file in path.rglob("config.json") if file.with_name("stages").is_dir()]
    images = (file for file in path.rglob("*") if file.name.lower().endswith(IMAGE_SUFFIXES))
    files, pictures = (
        [file for file in found if not any(map(file.is_relative_to, runs))]
        for found in (files, images)
    )
    return files if len(pictures) <= len(files) else []


def _shards(source: Source) -> ShardRows | None:
    is_path = isinstance(source.data, str | os.PathLike)
    if not (is_path and (files := _files_to_stream(local_input(name_of(source.data))))):
        return None
    for field in dataclasses.fields(source):
        is_given = getattr(source, field.name) not in (field.default, [])
        if field.name not in _READ_FOR_SHARDS and is_given:
            raise UsageError(f"{flag(field.name)} does not apply to shards such as {files[0]}.")
    if len(source.columns) > 1:
        raise UsageError(f"For shards, {flag('columns')} names the one that holds the rows.")
    return ShardRows(files, next(iter(source.columns), None), source.id)


def _floats(rows: np.ndarray) -> np.ndarray:
    return rows if rows.itemsize >= 4 else rows.astype(np.float32)


def _held_out(shards: ShardRows, part: splits.Part, most: int) -> Split:
    numbers, groups = part.blocks.numbers(), part.groups.repeat(part.blocks.lengths)
    kept = np.sort(host_generator(0, "held out").permutation(len(numbers))[:most])
    unlabelled = np.full(len(kept), UNLABELLED, np.int32)
    return Split(_floats(shards.take(numbers[kept])), unlabelled, numbers[kept], groups[kept])


def _streamed(source: Source, shards: ShardRows) -> Streamed:
    fingerprint, most = shards.fingerprint(), most_held(shards.width)
    column = splits.group_column(shards, source.group)
    parts = splits.split(shards, column, most)
    validation, test = (_held_out(shards, parts[name], most) for name in ("validation", "test"))
    test = dataclasses.replace(test, ids=np.array(shards.places(test.ids)))
    training, files = parts["train"].blocks, len({shard.path for shard in shards.shards})
    notes = [f"Rows that share a value of {column} stay in one split."] if column else []
    if shards.shards[0].rows > shards.shards[0].records:
        notes.append(
            "Each record is a sequence of rows, and stays in one split. If they are images, save "
            "them with the shape (n, height, width, 1)."
        )
    description = Description(
        source=name_of(source.data),
        fingerprint=splits.fingerprint(fingerprint, parts),
        order="shuffled across all shards",
        sizes={"train": training.rows, "validation": len(validation), "test": len(test)},
        notes=notes,
        columns=[f"Rows of {shards.width:,} {shards.dtype} values, streamed from {files:,} files."],
    )
    nothing = Split(*(part[:0] for part in vars(validation).values()))
    schemas = (TableSchema.numbered(shards.width),)
    return Streamed(
        nothing, validation, test, schemas, (), description, shards=shards, training=training
    )


def load(source: Source) -> Dataset:
    shards = _shards(source)
    return _streamed(source, shards) if shards else load_unlabelled(source, validation=True)


def inputs(source: Source, schema: Schema) -> Inputs:
    """Every row of `source`, for a trained model."""
    if not (shards := _shards(source)):
        return read_inputs(source, schema)
    numbers = np.arange(len(shards))
    ids = shards.names(numbers) if source.id else shards.places(numbers)
    return Inputs(schema.convert(_floats(shards.take(numbers))), np.array(ids), None)
