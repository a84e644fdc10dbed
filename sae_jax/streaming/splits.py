"""Hold rows of shards out, a whole group or sequence at a time."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sae_jax.errors import UsageError
from sae_jax.streaming.blocks import Blocks
from sae_jax.streaming.rows import Numbers
from sae_jax.streaming.shards import ShardRows

_HELD_OUT_SHARE = 0.1
_FEWEST_STRETCHES, _LONGEST_STRETCH = 2000, 64
_GROUP_COLUMNS = ("groups", "sequence")


class Part(NamedTuple):
    blocks: Blocks
    groups: Numbers
    """Of each block. Rows of one group are not independent of each other."""

    def only(self, chosen: Numbers) -> "Part":
        return Part(self.blocks[chosen], self.groups[chosen])


def group_column(rows: ShardRows, given: str | None) -> str | None:
    """The `given` column, or a usual one that all shards have."""
    usual = (n for n in _GROUP_COLUMNS if all(n in shard.columns for shard in rows.shards))
    return given or next(usual, None)


def _grouped(rows: ShardRows, column: str | None) -> Part:
    """All rows. With no column, a group is a sequence, or else a short stretch of neighbours."""
    stretch = int(np.clip(len(rows) // _FEWEST_STRETCHES, 1, _LONGEST_STRETCH))
    parts, labels = [], []
    for shard, start in zip(rows.shards, rows.starts, strict=False):
        length = shard.rows // shard.records
        if column:
            values = rows.column(shard, column)
            firsts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
            labels.append(values[firsts].astype(str))
        else:
            firsts = np.arange(0, shard.records, stretch if length == 1 else 1)
        parts.append(
            Blocks(start + firsts * length, np.diff(firsts, append=shard.records) * length)
        )
    blocks = Blocks.joined(parts)
    if not column:
        return Part(blocks, np.arange(len(blocks.starts)))
    return Part(blocks, np.unique(np.concatenate(labels), return_inverse=True)[1])


def _draw(part: Part, wanted: int, spare: int) -> tuple[Part, Part]:
    """Random groups with about `wanted` rows, and the rest, which has `spare` groups or more."""
    _, group = np.unique(part.groups, return_inverse=True)
    sizes = np.bincount(group, part.blocks.lengths)
    if len(sizes) <= spare:
        raise UsageError(
            "There are too few training rows, sequences or groups to hold some out. Give more."
        )
    order = np.random.default_rng(len(sizes)).permutation(len(sizes))
    count = min(np.searchsorted(sizes[order].cumsum(), wanted) + 1, len(sizes) - spare)
    drawn = np.isin(group, order[:count])
    return part.only(np.flatnonzero(drawn)), part.only(np.flatnonzero(~drawn))


def split(rows: ShardRows, column: str | None, most: int) -> dict[str, Part]:
    """`train`, `validation` and `test`. One that the files lack gets a tenth, up to `most` rows."""
    everything = _grouped(rows, column)
    owners = np.searchsorted(rows.starts, everything.blocks.starts, side="right") - 1
    given = np.array([shard.split for shard in rows.shards])[owners]
    parts = {
        name: everything.only(np.flatnonzero(given == name))
        for name in ("train", "validation", "test")
    }
    missing = [name for name in ("test", "validation") if not parts[name].blocks.rows]
    wanted = min(most, round(_HELD_OUT_SHARE * parts["train"].blocks.rows))
    for done, name in enumerate(missing):
        parts[name], parts["train"] = _draw(parts["train"], wanted, len(missing) - done)
    return parts


def fingerprint(rows: str, parts: Mapping[str, Part]) -> str:
    """Of the rows, given their own fingerprint, and of how they are split."""
    digest = hashlib.sha256(rows.encode())
    for blocks, groups in parts.values():
        digest.update(np.concatenate([blocks.starts, blocks.lengths, groups]).tobytes())
    return digest.hexdigest()[:16]
