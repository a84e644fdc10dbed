"""Plain sentences on what a run showed."""

import collections

from sae_jax.reporting.table import Results
from sae_jax.settings import show

_ADVICE = {
    "diverged": "Lower the learning rate.",
    "unconverged": "The SVM ran out of iterations; lower --svm_c.",
}


def _edges(results: Results) -> list[str]:
    assert results.selected is not None
    found = []
    for name in results.scanned:
        values = {show(row[name]): row[name] for row in results.rows}.values()
        if len(values) > 2 and all(type(value) in (int, float) for value in values):
            best = results.selected[name]
            if best and best in (min(values), max(values)):
                found.append(f"The best {name}, {best}, is at the edge of its scan. Extend it.")
    return found


def findings(results: Results) -> list[str]:
    found = []
    if results.missing:
        total = len(results.config["trials"])
        found.append(f"{results.missing:,} of {total:,} trials are not finished yet.")
    failures = collections.Counter(row["status"] for row in results.rows if row["status"] != "ok")
    for status, count in failures.items():
        found.append(f"{count:,} of {len(results.rows):,} trials {status}. {_ADVICE[status]}")
    if (best := results.selected) is None:
        return found
    if "dead_units" in best:
        found.append(
            f"Mean activation {best['mean_activation']:.3g}; {best['active_units']:.1f} units "
            f"active per patch; {best['dead_units']} dead units; "
            f"{best['explained_variance']:.1%} of the variance explained."
        )
    found += results.stored[best["trial"]]["findings"]
    validation = results.scores[0]
    if best[validation] is None:
        return found + (
            ["There is no validation score, so the first trial is the selected one."]
            if len(results.groups) > 1
            else []
        )
    baseline = results.baseline or {}
    other = baseline.get(validation)
    if other is not None and results.sign * (best[validation] - other) < 0:
        found.append(f"The baseline ({baseline['name']}) does better on validation data.")
    return found + _edges(results)
