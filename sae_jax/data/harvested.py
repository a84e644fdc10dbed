"""The metadata and the model inputs that the shards of `harvest` hold beside activations."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

KEY = b"sae-jax"
"""The key of our entry in a shard's Arrow metadata."""
TOKEN_IDS, TOKEN_ENDS, TEXT, PICTURE = "input_ids", "token_ends", "text", "picture"
_COMPARED_CHARACTERS = 32


class Origin(TypedDict, total=False):
    """The model and layer that rows come from. Up to `dataset_path`, the names are SAELens's."""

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
    """The hook as the user named it."""
    pool: str | None
    of_images: bool
    target: str
    """A transcoder's target, as the user named it."""
    views: dict[str, Origin]
    """The origin of each view of a crosscoder, which has no other field."""


class ShardMetadata(TypedDict):
    """A shard's metadata."""

    origins: dict[str, Origin]
    """The origin of each column of activations."""
    shards: int
    """The number of shards in the whole harvest."""


class HarvestedShards:
    """A harvest's shards, in order. A record is one sequence or image, and may have many rows."""

    def __init__(self, files: Sequence[Path], column: str, record: ShardMetadata) -> None:
        self._files, self._column = files, column
        self.origin, self.missing = record["origins"][column], record["shards"] - len(files)

    @classmethod
    def of(cls, files: Sequence[Path], column: str) -> HarvestedShards | None:
        """Returns None unless `harvest` wrote all the files, from one module of one model."""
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

    def _input_signature(self) -> list[pa.ChunkedArray]:
        """Returns columns that identify the records, whichever model has read them."""
        import pyarrow as pa
        import pyarrow.compute as pc

        names = {"id", "label", TEXT, TOKEN_ENDS}.intersection(self._shards[0].column_names)
        table = pa.concat_tables(shard.select(sorted(names)) for shard in self._shards)
        if self.origin["of_images"]:
            return table.columns
        if self.origin["pool"]:  # Each model cuts a long text off at another place.
            return [pc.utf8_slice_codeunits(table[TEXT], 0, _COMPARED_CHARACTERS)]
        return [table[TEXT], table[TOKEN_ENDS]]

    def has_inputs_of(self, other: HarvestedShards) -> bool:
        return self._files == other._files or self._input_signature() == other._input_signature()

    def inputs(self, records: np.ndarray) -> pa.Table:
        """Returns the model's inputs for these records, which must be in rising order."""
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


def cut_into_tokens(text: str, ends: Sequence[int]) -> list[str]:
    """Cuts a text into tokens, given the offset at which each token ends."""
    return [text[a:b] for a, b in zip([0, *ends], ends, strict=False)]


def token_texts(inputs: pa.Table) -> list[list[str]]:
    """Returns the text of each record, cut into its tokens."""
    pairs = zip(inputs[TEXT].to_pylist(), inputs[TOKEN_ENDS].to_pylist(), strict=True)
    return [cut_into_tokens(text, ends) for text, ends in pairs]
