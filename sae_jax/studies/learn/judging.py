"""Judge a dictionary by splicing its reconstruction into the model that the rows came from."""

import warnings

import numpy as np

from sae_jax.data import Dataset
from sae_jax.data.harvested import Origin
from sae_jax.data.screening import are_outliers
from sae_jax.errors import UsageError
from sae_jax.harvesting import process, remote
from sae_jax.ops.inference import jackknife
from sae_jax.reporting.metrics import Metric, SquaredError
from sae_jax.settings import not_none
from sae_jax.studies.learn.coder import Coder
from sae_jax.studies.learn.scores import Analysis

_MIN_RECORDS = 16
_PHRASES = {
    "ce_increase": "raises its cross-entropy by {} nats a token",
    "kl": "moves its predictions by a KL divergence of {} nats",
    "output_fvu": "changes its last layer by {} of that layer's variance",
}


def held_out_records(data: Dataset, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose test sequences or images with about `tokens` tokens, from as many groups as possible.

    Returns their numbers and their groups.
    """
    harvested = not_none(data.harvested)
    records, first = np.unique(harvested.records_of(data.test.places), return_index=True)
    groups = data.test.groups[first]
    count = max(_MIN_RECORDS, round(tokens / np.diff(harvested.starts)[records].mean()))
    spaced = np.linspace(0, len(records) - 1, min(count, len(records))).round().astype(int)
    chosen = np.sort(np.argsort(groups, kind="stable")[spaced])
    return records[chosen], groups[chosen]


def _splice(
    coder: Coder, data: Dataset, origin: Origin, records: np.ndarray
) -> dict[str, np.ndarray]:
    key = f"{data.description['fingerprint']} {len(records)}"
    request = key, origin, not_none(data.harvested).inputs(records)
    activations = process.call(remote.rows_to_splice, *request)
    original = activations[-1]
    rebuilt = coder.rebuilt(activations[0]).astype(original.dtype)
    if data.left_out["huge"]:  # Training never saw such rows, so they are not replaced.
        for rows in activations:
            is_huge = are_outliers(np.sum((rows - np.median(rows, axis=0)) ** 2, axis=1))
            rebuilt[is_huge] = original[is_huge]
    return process.call(remote.splice, *request, rebuilt)


def judge(coder: Coder, data: Dataset, origin: Origin, tokens: int) -> Analysis:
    """Measure how the model's output changes. A transcoder's output replaces its target."""
    hook = origin.get("target" if coder.tiling.target else "hook")
    if not (data.harvested and tokens and hook) or origin["pool"]:
        return Analysis({}, {}, [])
    records, groups = held_out_records(data, tokens)
    try:
        measures = _splice(coder, data, origin, records)
    except (UsageError, RuntimeError) as error:  # The trained dictionary is still worth keeping.
        warnings.warn(fault := f"The trial is not judged in the model. {error}", stacklevel=1)
        return Analysis({}, {}, [fault])
    columns, phrases, metric = {}, [], SquaredError()
    for name, sums in sorted(measures.items()):
        if not (counts := sums[:, 1] > 0).any():
            continue
        scores = jackknife(metric.value, sums[counts], groups[counts], 0 * groups[counts])
        # A rise in cross-entropy may be negative, so its interval is not on a log scale.
        is_signed = name == "ce_increase"
        value, low, high = Metric.estimate(metric, scores) if is_signed else metric.estimate(scores)
        columns[f"test_{name}"] = value
        if name in _PHRASES:
            columns |= {f"test_{name}_low": low, f"test_{name}_high": high}
            phrases.append(_PHRASES[name].format(f"{value:.3g} ({low:.3g} to {high:.3g})"))
    kind = "images" if origin["of_images"] else "sequences"
    where = f"In place of {hook} of {origin['model_name']}, on {len(records):,} test {kind}"
    what = "transcoder" if coder.tiling.target else "reconstruction"
    finding = f"{where}, the {what} {' and '.join(phrases)}."
    return Analysis(columns, {}, [finding] if phrases else [])
