"""What the shards of `harvest` hold beside activations: where they came from, and their inputs."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

KEY = b"sae-jax"
"""Of the entry in a shard's metadata."""
TOKEN_IDS, TOKEN_ENDS, TEXT, PICTURE = "input_ids", "token_ends", "text", "picture"
_MARKED_CHARACTERS = 32


class Origin(TypedDict, total=False):
    """Where rows were taken. The names are those of SAELens's metadata, up to `dataset_path`."""

    model_name: str
    model_class_name: str
    model_from_pretrained_kwargs: dict[str, str]
    hook_name: str
    """The path, in the whole model, of the module whose output the rows are."""
    hook_name_out: str
    """The same for a transcoder's target."""
    context_size: int | None
    prepend_bos: bool
    exclude_special_tokens: list[int]
    dataset_path: str
    hook: str
    """As the user named it."""
    pool: str | None
    of_images: bool
    target: str
    """A transcoder's, as the user named it."""
    views: dict[str, Origin]
    """A crosscoder has these alone."""


class Record(TypedDict):
    """A shard's metadata."""

    origins: dict[str, Origin]
    """By column."""
    shards: int
    """How many the whole harvest has."""


class Harvested:
    """Shards in the order of their rows. A record is one sequence or image, and has many rows."""

    def __init__(self, files: Sequence[Path], column: str, record: Record) -> None:
        self._files, self._column = files, column
        self.origin, self.missing = record["origins"][column], record["shards"] - len(files)

    @classmethod
    def of(cls, files: Sequence[Path], column: str) -> Harvested | None:
        """None unless `harvest` wrote them all, from one module of one model."""
        if not all(file.suffix == ".arrow" for file in files):
            return None
        records = [json.loads(_metadata(file).get(KEY, "{}")) for file in files]
        origins = [
            record.get("origins", {}).get(column, {}) | {"dataset_path": ""} for record in records
        ]
        is_one = "hook" in origins[0] and all(origin == origins[0] for origin in origins)
        return cls(files, column, records[0]) if is_one else None

    @cached_property
    def _shards(self) -> list[pa.Table]:
        import pyarrow as pa

        return [pa.ipc.open_file(pa.memory_map(str(file))).read_all() for file in self._files]

    @cached_property
    def starts(self) -> np.ndarray:
        """Each record's first row, and then the number of rows."""
        import pyarrow.compute as pc

        if self.origin["pool"]:
            return np.arange(1 + sum(map(len, self._shards)))
        lengths = (pc.list_value_length(shard[self._column]).to_numpy() for shard in self._shards)
        return np.cumsum(np.concatenate([[0], *lengths]))

    def records_of(self, rows: np.ndarray) -> np.ndarray:
        return records_of(rows, self.starts)

    def _marks(self) -> list[pa.ChunkedArray]:
        """What tells a record from the others, whichever model has read it."""
        import pyarrow as pa
        import pyarrow.compute as pc

        names = {"id", "label", TEXT, TOKEN_ENDS}.intersection(self._shards[0].column_names)
        table = pa.concat_tables(shard.select(sorted(names)) for shard in self._shards)
        if self.origin["of_images"]:
            return table.columns
        if self.origin["pool"]:  # Each model cuts a long text off at another place.
            return [pc.utf8_slice_codeunits(table[TEXT], 0, _MARKED_CHARACTERS)]
        return [table[TEXT], table[TOKEN_ENDS]]

    def has_inputs_of(self, other: Harvested) -> bool:
        return self._files == other._files or self._marks() == other._marks()

    def inputs(self, records: np.ndarray) -> pa.Table:
        """What the model was given, for records in rising order."""
        import pyarrow as pa

        edges = np.cumsum([0, *map(len, self._shards)])
        names = [PICTURE] if self.origin["of_images"] else [TOKEN_IDS, TOKEN_ENDS, TEXT]
        parts = np.split(records, np.searchsorted(records, edges[1:-1]))
        return pa.concat_tables(
            shard.select(names).take(part - first)
            for shard, part, first in zip(self._shards, parts, edges[:-1], strict=True)
        )


def _metadata(file: Path) -> dict[bytes, bytes]:
    import pyarrow as pa

    with pa.memory_map(str(file)) as mapped:
        return (mapped.read(6) == b"ARROW1" and pa.ipc.open_file(mapped).schema.metadata) or {}


def records_of(rows: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
    """The record that each row is in. With no `starts`, every row is a record."""
    return rows if starts is None else np.searchsorted(starts, rows, "right") - 1


def cut(text: str, ends: Sequence[int]) -> list[str]:
    return [text[a:b] for a, b in zip([0, *ends], ends, strict=False)]


def pieces(inputs: pa.Table) -> list[list[str]]:
    """The text of each record, cut into that of its rows."""
    pairs = zip(inputs[TEXT].to_pylist(), inputs[TOKEN_ENDS].to_pylist(), strict=True)
    return [cut(text, ends) for text, ends in pairs]
