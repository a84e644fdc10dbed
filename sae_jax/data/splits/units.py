"""Units of independence: the groups, identical rows and runs that no split may divide."""

import numpy as np

from sae_jax.data.limits import row_blocks

_SAMPLE_PAIRS, _SAMPLE_COLUMNS = 2000, 64


def find_units(
    x: np.ndarray,
    y: np.ndarray | None,
    groups: np.ndarray | None,
    ordered: np.ndarray,
    notes: list[str],
) -> np.ndarray:
    """A number for each row's unit. Runs are sought where `ordered`; `y` is classes or a view."""
    x = x.reshape(len(x), -1)
    every, originals = np.arange(len(x)), _originals(x)
    is_copy = originals != every
    if copies := np.count_nonzero(is_copy):
        notes.append(f"Copies of another row ({copies:,}) stay in its split.")
    if groups is not None:
        units = np.unique(groups, return_inverse=True)[1]
        units = np.where(np.isin(groups.astype(str), ("", "nan")), len(x) + every, units)
        units = _join(units, originals) if copies else units
        notes.append(f"The rows form {len(np.unique(units)):,} groups, and no split divides one.")
    else:
        units, rows = every.copy(), np.flatnonzero(ordered & ~is_copy)
        if (length := _run_length(x, y, rows)) > 1:
            units[rows] = _runs(x, y if y is not None and y.ndim == 1 else None, rows, length)
            notes.append(
                "Neighbouring rows are alike, so they are held out in runs of about "
                f"{len(rows) // len(np.unique(units[rows])):,}. If they form groups, pass --group."
            )
        units = units[originals]
    return (np.cumsum(np.bincount(units) > 0, dtype=np.int32) - 1)[units]


def _originals(x: np.ndarray) -> np.ndarray:
    """The first row that each row is a copy of. Rows that agree by chance are not copies."""
    words = x.view(np.uint32 if x[0].nbytes % 4 == 0 else np.uint8)
    for width in (6, None):  # Measurements differ within their first cells, which is quick to see.
        cells = words[:, :width]
        weights = np.random.RandomState(0).randint(2**63, size=cells.shape[1], dtype=np.uint64) | 1
        hashes = np.concatenate([block.astype(np.uint64) @ weights for block in row_blocks(cells)])
        if np.diff(np.sort(hashes)).all():
            return np.arange(len(x))
    _, first, which, counts = np.unique_all(hashes)
    repeated, chance = np.flatnonzero(counts > 1), np.zeros(len(first))
    if x.shape[1] < _SAMPLE_COLUMNS:  # How often independent columns would make each row.
        chance[repeated] = len(x)
        for column in x.T:
            values, cells = np.sort(column), column[first[repeated]]
            equal = values.searchsorted(cells, "right") - values.searchsorted(cells)
            chance[repeated] *= equal / len(x)
    is_copied = (chance < 0.1) & (counts <= max(10, len(x) // 10))
    return np.where(is_copied[which], first[which], np.arange(len(x)))


def _join(units: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Groups that share a row become one, unless so many do that sharing must be ordinary."""
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(units)), (units, units[originals])), (units.max() + 1,) * 2)
    joined = csgraph.connected_components(links, directed=False)[1][units]
    return joined if 2 * len(np.unique(joined)) >= len(np.unique(units)) else units


def _run_length(x: np.ndarray, y: np.ndarray | None, rows: np.ndarray) -> int:
    """Several times the distance over which rows are alike in both input and target.

    Only both together let a model score by recalling a neighbour. At least 20 runs are left.
    """
    classes = y if y is not None and y.ndim == 1 else np.zeros(len(x), int)
    rows, lag = rows[classes[rows] >= 0], 1
    longest, random = max(len(rows) // 50, min(len(rows) // 20, 250)), np.random.RandomState(0)
    while 2 * lag <= longest:
        places = np.arange(0, len(rows) - lag, max(1, len(rows) // _SAMPLE_PAIRS))
        here, near = rows[places], rows[places + lag]
        if y is not None and not _are_alike(y, here, near, random.permutation(near)):
            break
        # Strangers come from the same class, or any file sorted by class would look like a series.
        here, near = (part[classes[here] == classes[near]] for part in (here, near))
        far = np.empty_like(near)
        far[np.argsort(classes[near])] = near[np.lexsort((random.rand(len(near)), classes[near]))]
        if not _are_alike(x, here, near, far):
            break
        lag *= 2
    return min(4 * lag, longest) if lag > 1 else 1


def _are_alike(values: np.ndarray, here: np.ndarray, near: np.ndarray, far: np.ndarray) -> bool:
    """A sign test: whether in some column, neighbours are clearly closer than strangers."""
    if values.ndim == 1:
        gain = ((values[here] == values[near]) * 1.0 - (values[here] == values[far]))[:, None]
    else:
        own = _sample(values, here)
        gain = np.abs(own - _sample(values, far)) - np.abs(own - _sample(values, near))
    wins, losses = (gain > 0).sum(axis=0), (gain < 0).sum(axis=0)
    margin = np.maximum(4 * np.sqrt(wins + losses), (wins + losses) / 10)
    return bool((wins - losses > margin).any())


def _sample(values: np.ndarray, rows: np.ndarray, most: int = _SAMPLE_COLUMNS) -> np.ndarray:
    flat = values.reshape(len(values), -1)
    columns = np.linspace(0, flat.shape[1] - 1, min(flat.shape[1], most)).astype(int)
    return flat[np.ix_(rows, columns)].astype(float)


def _runs(x: np.ndarray, classes: np.ndarray | None, rows: np.ndarray, length: int) -> np.ndarray:
    """The first row of each row's run. Cuts fall where the class changes or the rows jump."""
    steps = np.nan_to_num(np.abs(np.diff(_sample(x, rows, 16), axis=0, prepend=np.nan)))
    jumps = (steps / (steps.mean(axis=0) + 1e-300)).mean(axis=1)
    if classes is None:
        return rows[_cut(jumps, length)]
    labels, starts = classes[rows], np.zeros(len(rows), bool)
    starts[labels >= 0] = np.diff(labels[labels >= 0], prepend=-1) != 0
    # A cut inside a class's stretch flatters a model, and one at its end misleads it, as the
    # nearest training rows are then of another class. A mixture balances the two.
    if (stretch := len(rows) // starts.sum()) > 1.5 * length:
        stretch_starts = np.maximum.accumulate(starts * np.arange(len(rows)))
        runs = rows[np.maximum(stretch_starts, _cut(jumps, 3 * stretch // 2))]
    else:
        is_near = (np.arange(len(rows)) + length // 4) % length <= length // 2
        runs = rows[_cut(jumps + (starts & is_near) * (1 + jumps.max()), length)]
    for label in np.flatnonzero(np.bincount(labels[starts]) < 2):
        # A class that lies in one place needs runs of its own, or it could never be held out.
        if len(own := np.flatnonzero(labels == label)):
            runs[own] = len(x) + rows[own][_cut(jumps[own], min(length, -(-len(own) // 10)))]
    return runs


def _cut(jumps: np.ndarray, length: int) -> np.ndarray:
    """The start of each place's run, cut at the largest jump near each multiple of `length`."""
    count, margin = max(0, round(len(jumps) / length) - 1), (length + 1) // 2
    windows = jumps[margin : margin + count * length]
    windows = np.pad(windows, (0, count * length - len(windows))).reshape(count, length)
    cuts = np.append(0, margin + length * np.arange(count) + windows.argmax(axis=1))
    return cuts[np.searchsorted(cuts, np.arange(len(jumps)), "right") - 1]
