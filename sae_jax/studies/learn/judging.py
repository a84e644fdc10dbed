"""Judge a dictionary inside the model that its rows came from."""

import warnings

import numpy as np

from sae_jax.data import Dataset
from sae_jax.data.harvested import Origin
from sae_jax.data.screening import are_far
from sae_jax.errors import UsageError
from sae_jax.ops.inference import jackknife
from sae_jax.reporting.metrics import Estimate, Metric, SquaredError
from sae_jax.settings import not_none
from sae_jax.studies.learn.coder import Coder

_FEWEST_INPUTS = 16
_SENTENCES = {
    "ce_increase": "raises its cross-entropy by {} nats a token",
    "kl": "moves its predictions by a KL divergence of {} nats",
    "output_fvu": "changes its last layer by {} of that layer's variance",
}


def held_out_records(data: Dataset, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Test sequences or images with about so many tokens, and their groups, which are many."""
    harvested = not_none(data.harvested)
    records, first = np.unique(harvested.records_of(data.test.places), return_index=True)
    groups = data.test.groups[first]
    count = max(_FEWEST_INPUTS, round(tokens / np.diff(harvested.starts)[records].mean()))
    spread = np.linspace(0, len(records) - 1, min(count, len(records))).round().astype(int)
    chosen = np.sort(np.argsort(groups, kind="stable")[spread])
    return records[chosen], groups[chosen]


def _changes(
    coder: Coder, data: Dataset, origin: Origin, records: np.ndarray
) -> dict[str, np.ndarray]:
    from sae_jax.harvesting import process, remote

    harvested, name = not_none(data.harvested), f"{data.description['fingerprint']} {len(records)}"
    asked = name, origin, harvested.inputs(records)
    taken = process.call(remote.rows_of, *asked)
    rebuilt = coder.rebuilt(taken[0]).astype(taken[-1].dtype)
    for rows in taken * bool(data.left_out["huge"]):  # Training never saw such rows, so they stay.
        is_far = are_far(np.sum((rows - np.median(rows, axis=0)) ** 2, axis=1))
        rebuilt[is_far] = taken[-1][is_far]
    return process.call(remote.changes, *asked, rebuilt)


def judge(
    coder: Coder, data: Dataset, origin: Origin, tokens: int
) -> tuple[dict[str, float], list[str]]:
    """Cells of results.csv, and findings. A transcoder takes the place of its target."""
    place = origin.get("target" if coder.tiling.target else "hook")
    if not (data.harvested and tokens and place) or origin["pool"]:
        return {}, []
    records, groups = held_out_records(data, tokens)
    try:
        changes = _changes(coder, data, origin, records)
    except (UsageError, RuntimeError) as error:  # The training is worth keeping all the same.
        warnings.warn(fault := f"The trial is not judged in the model. {error}", stacklevel=1)
        return {}, [fault]
    columns, said, metric = {}, [], SquaredError()
    for name, sums in sorted(changes.items()):
        counts = sums[:, 1] > 0
        if not counts.any():
            continue
        units = jackknife(metric.value, sums[counts], groups[counts], 0 * groups[counts])
        # A rise in cross-entropy may be negative, so its interval is not on a log scale.
        found: Estimate = (Metric if name == "ce_increase" else SquaredError).estimate(
            metric, units
        )
        columns[f"test_{name}"] = found.value
        if name in _SENTENCES:
            columns |= {f"test_{name}_low": found.low, f"test_{name}_high": found.high}
            said.append(_SENTENCES[name].format("{:.3g} ({:.3g} to {:.3g})".format(*found)))
    kind = "images" if origin["of_images"] else "sequences"
    where = f"In place of {place} of {origin['model_name']}, on {len(records):,} test {kind}"
    what = "transcoder" if coder.tiling.target else "reconstruction"
    return columns, [f"{where}, the {what} {' and '.join(said)}."] * bool(said)
