"""Finds the rows that must stay in one split: named groups, copies, and runs of similar rows."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from sae_jax.data.lazy import Array

_SAMPLE_PAIRS, _SAMPLE_COLUMNS, _SAMPLE_VALUES = 2000, 64, 2**26
_MAX_MERGED_GROUPS = 10
"""A row that more groups than this share, such as a common token, does not merge them."""
_MAX_UNSUPERVISED_RUN = 1024
"""With no target to leak, rows that are alike over a longer distance only share a source."""
_MAX_ROWS_FOR_JUMPS = 2**20


@dataclasses.dataclass(frozen=True)
class Groups:
    """Named groups. `codes` index `names`, which are sorted as text whatever their type was."""

    codes: np.ndarray
    names: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Groups:
        distinct, which = np.unique(values, return_inverse=True)
        names, ranks = np.unique(distinct.astype(str), return_inverse=True)
        return cls(ranks.astype(np.int32)[which], names)

    @property
    def row_names(self) -> np.ndarray:
        return self.names[self.codes]

    def equals(self, other: Groups) -> bool:
        return np.array_equal(self.codes, other.codes) and np.array_equal(self.names, other.names)

    def __getitem__(self, rows: np.ndarray) -> Groups:
        return Groups(self.codes[rows], self.names)


def find_groups(
    inputs: Sequence[tuple[Array, np.ndarray]],
    y: Array | None,
    named: Groups | None,
    ordered: np.ndarray,
    notes: list[str],
) -> np.ndarray:
    """Returns a group number for each row. No split may divide a group.

    `inputs` are the views other than the target, each with its row hashes, and `y` is class numbers
    or a second view. Without `named` groups, runs are sought among the `ordered` rows.
    """
    x, hashes = inputs[0]
    every, originals = np.arange(len(x)), find_originals(x, hashes)
    for other in inputs[1:]:
        links = np.append(originals, find_originals(*other))
        originals = _connected_components(len(x), np.tile(every, 2), links)
    is_copy = originals != every
    if named is not None:
        is_missing = np.isin(named.names, ("", "nan"))[named.codes]
        groups = renumber(np.where(is_missing, len(named.names) + every, named.codes))
        groups = _merge_overlapping(groups, originals, hashes) if is_copy.any() else groups
        notes.append(f"The rows form {groups.max() + 1:,} groups, and no split divides one.")
        return groups
    if is_copy.any():
        notes.append(f"Copies of another row ({is_copy.sum():,}) stay in its split.")
    rows = np.flatnonzero(ordered & ~is_copy)
    if (length := _run_length(x, y, rows)) > 1:
        every[rows] = _find_runs(x, _classes(y), rows, length)
        runs = renumber(every[rows]).max() + 1
        notes.append(
            "Neighbouring rows are alike, so they are held out in runs of about "
            f"{len(rows) // runs:,}. If they form groups, pass --group."
        )
    return renumber(every[originals])


def renumber(numbers: np.ndarray) -> np.ndarray:
    """Maps the numbers to 0, 1, 2 and so on, keeping their order."""
    is_used = np.zeros(numbers.max(initial=0) + 1, bool)
    is_used[numbers] = True
    return (np.cumsum(is_used, dtype=np.int32) - 1)[numbers]


def find_originals(x: Array, hashes: np.ndarray) -> np.ndarray:
    """Returns the first row that each row equals. Rows that agree by chance are not copies."""
    originals, ordered = np.arange(len(x)), np.sort(hashes)
    earlier, later = ordered[:-1], ordered[1:]
    if not len(repeated := np.unique(later.compress(later == earlier))):
        return originals
    rows = np.flatnonzero(repeated.take(repeated.searchsorted(hashes), mode="clip") == hashes)
    _, first, which, counts = np.unique_all(hashes[rows])
    chance = np.zeros(len(first))
    if (width := np.prod(x.shape[1:])) < _SAMPLE_COLUMNS:
        # How often independent columns would make each row.
        sample = sample_cells(x, np.arange(0, len(x), 1 + len(x) * width // _SAMPLE_VALUES))
        chance += len(x)
        for column, cells in zip(sample.T, sample_cells(x, rows[first]).T, strict=True):
            values = np.sort(column)
            equal = values.searchsorted(cells, "right") - values.searchsorted(cells)
            chance *= equal / len(values)
    is_copied = ((chance < 0.1) & (counts <= max(10, len(x) // 10)))[which]
    originals[rows[is_copied]] = rows[first][which][is_copied]
    return originals


def _connected_components(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Labels each node of a graph with the first node that it is connected to."""
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(left), bool), (left, right)), (count, count))
    sets = csgraph.connected_components(links, directed=False)[1]
    return np.unique(sets, return_index=True)[1][sets]


def _merge_overlapping(groups: np.ndarray, originals: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Merges groups that have the same rows, and small sets of groups that share a rare row."""
    sums = np.zeros(count := groups.max() + 1, np.uint64)
    np.add.at(sums, groups, hashes)
    _, first, same = np.unique(sums, return_index=True, return_inverse=True)
    is_chance = np.ones(count, bool)
    is_chance[groups[originals != np.arange(len(groups))]] = False
    groups = np.where(is_chance, np.arange(count), first[same])[groups]
    is_rare = np.bincount(originals)[originals] <= _MAX_MERGED_GROUPS
    links = is_rare & (groups != groups[originals])
    lowest = _connected_components(count, groups[links], groups[originals[links]])
    are_few = np.bincount(lowest)[lowest] <= np.clip(count // 10, 2, _MAX_MERGED_GROUPS)
    return renumber(np.where(are_few, lowest, np.arange(count))[groups])


def _classes(y: Array | None) -> np.ndarray | None:
    return np.asarray(y) if y is not None and y.ndim == 1 else None


def _run_length(x: Array, y: Array | None, rows: np.ndarray) -> int:
    """Returns four times the distance over which rows are alike in both input and target.

    A model can score by recalling a neighbour only if both are alike. The length is capped so that
    there are at least 20 runs.
    """
    classes = np.zeros(len(x), np.int8) if (given := _classes(y)) is None else given
    rows, lag = rows[classes[rows] >= 0], 1
    longest, random = max(len(rows) // 50, min(len(rows) // 20, 250)), np.random.RandomState(0)
    longest = min(longest, _MAX_UNSUPERVISED_RUN) if y is None else longest
    while 2 * lag <= longest:
        places = np.arange(0, len(rows) - lag, max(1, len(rows) // _SAMPLE_PAIRS))
        here, near = rows[places], rows[places + lag]
        if y is not None and not _are_neighbours_closer(y, here, near, random.permutation(near)):
            break
        # Distant rows are drawn from the same class, or a file sorted by class would pass for runs.
        here, near = (part[classes[here] == classes[near]] for part in (here, near))
        far = np.empty_like(near)
        far[np.argsort(classes[near])] = near[np.lexsort((random.rand(len(near)), classes[near]))]
        if not _are_neighbours_closer(x, here, near, far):
            break
        lag *= 2
    return min(4 * lag, longest) if lag > 1 else 1


def _are_neighbours_closer(
    values: Array, here: np.ndarray, near: np.ndarray, far: np.ndarray
) -> bool:
    """A sign test: whether in some column, neighbours are clearly closer than distant rows."""
    if values.ndim == 1:
        labels = np.asarray(values)
        gain = ((labels[here] == labels[near]) * 1.0 - (labels[here] == labels[far]))[:, None]
    else:
        own = sample_cells(values, here)
        gain = np.abs(own - sample_cells(values, far)) - np.abs(own - sample_cells(values, near))
    wins, losses = (gain > 0).sum(axis=0), (gain < 0).sum(axis=0)
    margin = np.maximum(4 * np.sqrt(wins + losses), (wins + losses) / 10)
    return bool((wins - losses > margin).any())


def sample_cells(values: Array, rows: np.ndarray, most: int = _SAMPLE_COLUMNS) -> np.ndarray:
    """Returns evenly spaced cells of these rows, as a matrix of floats."""
    width = int(np.prod(values.shape[1:]))
    columns, chosen = np.linspace(0, width - 1, min(width, most)).astype(int), rows[:, None]
    if isinstance(values, np.ndarray):
        return values[chosen, *np.unravel_index(columns, values.shape[1:])].astype(float)
    blocks = np.array_split(rows, 1 + len(rows) * width // 2**22)
    return np.concatenate([np.asarray(values[block])[:, columns] for block in blocks]).astype(float)


def _find_runs(x: Array, classes: np.ndarray | None, rows: np.ndarray, length: int) -> np.ndarray:
    """Labels each row with the start of its run. Runs end where the class or the values jump."""
    jumps = np.zeros(len(rows), np.float32)
    if len(rows) <= _MAX_ROWS_FOR_JUMPS:  # With more runs, a few badly placed cuts do no harm.
        steps = np.nan_to_num(np.abs(np.diff(sample_cells(x, rows, 16), axis=0, prepend=np.nan)))
        jumps = (steps / (steps.mean(axis=0) + 1e-300)).mean(axis=1)
    if classes is None:
        return rows[_cut_at_jumps(jumps, length)]
    labels, starts = classes[rows], np.zeros(len(rows), bool)
    starts[labels >= 0] = np.diff(labels[labels >= 0], prepend=-1) != 0
    # A cut inside a class's stretch flatters a model, and one at its end misleads it, as the
    # nearest training rows are then of another class. A mixture balances the two.
    if (stretch := len(rows) // int(starts.sum())) > 1.5 * length:
        stretch_starts = np.maximum.accumulate(starts * np.arange(len(rows)))
        runs = rows[np.maximum(stretch_starts, _cut_at_jumps(jumps, 3 * stretch // 2))]
    else:
        is_near = (np.arange(len(rows)) + length // 4) % length <= length // 2
        runs = rows[_cut_at_jumps(jumps + (starts & is_near) * (1 + jumps.max()), length)]
    for label in np.flatnonzero(np.bincount(labels[starts]) < 2):
        # A class that lies in one place needs runs of its own, or it could never be held out.
        if len(own := np.flatnonzero(labels == label)):
            cuts = _cut_at_jumps(jumps[own], min(length, -(-len(own) // 10)))
            runs[own] = len(x) + rows[own][cuts]
    return runs


def _cut_at_jumps(jumps: np.ndarray, length: int) -> np.ndarray:
    """Cuts at the largest jump near each multiple of `length`, and labels rows by run start."""
    count, margin = max(0, round(len(jumps) / length) - 1), (length + 1) // 2
    windows = jumps[margin : margin + count * length]
    windows = np.pad(windows, (0, count * length - len(windows))).reshape(count, length)
    cuts = np.append(0, margin + length * np.arange(count) + windows.argmax(axis=1))
    return np.repeat(cuts, np.diff(np.minimum(cuts, len(jumps)), append=len(jumps)))
