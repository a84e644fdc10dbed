"""Which units of a crosscoder are shared, and which belong to one view.

A short decoder does not show that a view lacks a unit's feature: another unit may rebuild it there,
or it may be left in that view's error. Latent scaling looks for it in both (Minder et al.,
"Robustly identifying concepts introduced during chat fine-tuning using crosscoders", 2025).
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sae_jax.data.lazy import LazyArray, widened
from sae_jax.ops.batches import Report
from sae_jax.ops.random import host_generator
from sae_jax.reporting import panels
from sae_jax.reporting.panels import Panel
from sae_jax.studies.learn.coder import RARE_UNIT, SHARED_UNIT, Coder, Sharing

_FIRINGS, _FEWEST_FIRINGS = 500, 10
"""Rows are read until an average unit has fired as often as the first."""
_ROWS_AT_ONCE = 8192
_LENGTH, _RECONSTRUCTION, _ERROR = 0.5, 0.5, 0.2
"""A unit belongs to one view if, in every other, it has less than these shares of all three."""
_ALIGNED = 0.2
"""Two views whose columns correlate this much, on average, are in the same coordinates."""


class _Sums:
    """Over the rows, for each unit with code f: sums of f z and of f^2 |z|^2 in each view, where z
    is the reconstruction, and then the error."""

    def __init__(self, coder: Coder) -> None:
        (hidden, width), views = coder.dictionary.shape, len(coder.tiling.views)
        self._coder, self.rows = coder, 0
        self.products, self.squares = np.zeros((2, hidden, width)), np.zeros((2, hidden, views))
        self.firings, self.power = np.zeros(hidden), np.zeros(hidden)
        self.overlaps = np.zeros((views, views))

    def add(self, rows: np.ndarray) -> None:
        codes, tiling = self._coder.sparse_codes(rows), self._coder.tiling
        scale = self._coder.weights.scaling.rows
        rows, rebuilt = scale(rows), scale(self._coder.rebuilt(rows))
        for kind, z in enumerate((rebuilt, rows - rebuilt)):
            self.products[kind] += codes.T @ z
            lengths = np.stack([np.vecdot(view, view) for view in tiling.apart(z)], axis=1)
            self.squares[kind] += (codes**2).T @ lengths
        self.firings += (codes != 0).sum(axis=0)
        self.power += (codes**2).sum(axis=0)
        views = tiling.apart(rows)
        self.overlaps += [
            [np.vdot(a, b) if a.shape == b.shape else 0 for a in views] for b in views
        ]
        self.rows += len(rows)

    def ratios(self, directions: Sequence[np.ndarray], own: int, other: int) -> np.ndarray:
        """(hidden, 2), if the units are taken to belong to the view `own`."""
        products, direction = self._coder.tiling.apart(self.products), directions[own]
        length = np.linalg.norm(direction, axis=1)
        here = np.vecdot(products[own], direction)
        # The error counts as it would be without this unit.
        here[1] += self.power * length**2
        there = products[other].copy()
        there[1] += self.power[:, None] * directions[other]
        pair = self.overlaps[np.ix_([own, other], [own, other])]
        if pair[0, 1] > _ALIGNED * np.sqrt(pair[0, 0] * pair[1, 1]):
            found = np.vecdot(there, direction)
        else:
            # No direction of one view names one of the other, so the best counts. Leaving out
            # each row's product with itself keeps noise from adding to its length.
            chance = self.squares[..., other]
            found = length * np.sqrt(np.maximum(np.vecdot(there, there) - chance, 0))
        return (found / np.where(here > 0, here, np.nan)).T


def compare_views(coder: Coder, training: LazyArray, report: Report) -> Sharing:
    order, sums = host_generator(0, "sharing").permutation(len(training)), _Sums(coder)
    for start in range(0, len(order), _ROWS_AT_ONCE):
        sums.add(widened(training[np.sort(order[start : start + _ROWS_AT_ONCE])]))
        if (done := sums.firings.mean() / _FIRINGS) >= 1:
            break
        report(max(done, sums.rows / len(order)))
    directions = coder.tiling.apart(coder.dictionary / coder.weights.scaling.scale)
    norms = np.stack([np.linalg.norm(part, axis=1) for part in directions], axis=1)
    norms /= np.linalg.norm(norms, axis=1, keepdims=True) + 1e-30
    longest, ratios = norms.argmax(axis=1), np.zeros((len(norms), 2))
    for own in range(len(directions)):
        others = [sums.ratios(directions, own, k) for k in range(len(directions)) if k != own]
        ratios[longest == own] = np.max(others, axis=0)[longest == own]
    *_, second, first = np.sort(norms).T
    is_alone = (second < _LENGTH * first) & (ratios < (_RECONSTRUCTION, _ERROR)).all(axis=1)
    only_in = np.where(is_alone, longest, SHARED_UNIT)
    only_in[is_rare := sums.firings < _FEWEST_FIRINGS], ratios[is_rare] = RARE_UNIT, np.nan
    return Sharing(np.float32(norms), np.float32(ratios), only_in.astype(np.int32))


def unit_columns(sharing: Sharing, names: Sequence[str]) -> dict[str, np.ndarray]:
    """For units.csv."""
    owners = np.array([*names, "", ""])[sharing.only_in]
    norms = {f"norm_{name}": own for name, own in zip(names, sharing.norms.T, strict=True)}
    ratios = dict(zip(("reconstruction_ratio", "error_ratio"), sharing.ratios.T, strict=True))
    return {"only_in": owners} | {n: v.astype(float).round(4) for n, v in (norms | ratios).items()}


def described(
    sharing: Sharing, names: Sequence[str]
) -> tuple[dict[str, int], Mapping[str, Panel], list[str]]:
    """Cells of results.csv, figures and findings."""
    kinds = {"shared": SHARED_UNIT} | {f"only in {name}": k for k, name in enumerate(names)}
    members = {kind: sharing.only_in == number for kind, number in kinds.items()}
    counts = {kind: int(own.sum()) for kind, own in members.items()}
    points = {kind: tuple(sharing.ratios[own].clip(-0.5, 1.5).T) for kind, own in members.items()}
    scaling = panels.curves(
        "Latent scaling",
        "reconstruction ratio",
        "error ratio",
        points,
        dots=True,  # type: ignore[arg-type]
    )
    said = ", ".join(
        f"{count:,} {'is' if count == 1 else 'are'} {k}" for k, count in counts.items()
    )
    rare = np.sum(sharing.only_in == RARE_UNIT)
    findings = [
        f"Of the units, {said}" + f", and {rare:,} fire too rarely to tell" * bool(rare) + "."
    ]
    if not counts["shared"]:
        findings.append("No unit is shared. Check that each row is of one example in all views.")
    cells = {"shared_units": counts.pop("shared")}
    cells |= {f"units_only_in_{name}": n for name, n in zip(names, counts.values(), strict=True)}
    return cells, {"latent_scaling": scaling}, findings
