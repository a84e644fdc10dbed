"""Find which units of a crosscoder are shared, and which belong to one view.

A short decoder does not show that a view lacks a unit's feature: another unit may rebuild it there,
or it may be left in that view's error. Latent scaling looks for it in both (Minder et al.,
"Robustly identifying concepts introduced during chat fine-tuning using crosscoders", 2025).
"""

from collections.abc import Sequence

import numpy as np

from sae_jax.data.lazy import LazyArray, widened
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.ops.random import host_generator
from sae_jax.reporting import panels
from sae_jax.studies.learn.coder import RARE_UNIT, SHARED_UNIT, Coder, Sharing
from sae_jax.studies.learn.scores import Analysis, normalise

_MEAN_FIRINGS, _MIN_FIRINGS, _ROWS_AT_ONCE = 500, 10, 8192
_NORM_RATIO, _RECONSTRUCTION_RATIO, _ERROR_RATIO = 0.5, 0.5, 0.2
"""A unit belongs to one view if it is under all three of these in every other view."""
_ALIGNED = 0.2
"""Two views whose columns correlate this much, on average, have the same coordinates."""


class _LatentScaling:
    """Accumulates the sums that regress the reconstruction and the error on each unit's code.

    With f a unit's code, `products` sums f z, `squares` sums f^2 |z|^2 in each view, and `power`
    sums f^2. Along the first axis, z is the reconstruction and then the error.
    """

    def __init__(self, coder: Coder) -> None:
        (hidden, width), views = coder.dictionary.shape, len(coder.tiling.views)
        self._coder, self._split = coder, coder.tiling.split_views
        self.products, self.squares = np.zeros((2, hidden, width)), np.zeros((2, hidden, views))
        self.firings, self.power = np.zeros(hidden), np.zeros(hidden)
        self.gram = np.zeros((views, views))

    def add(self, rows: np.ndarray) -> None:
        codes, rebuilt = self._coder.encode_and_decode(rows)
        rows, rebuilt = map(self._coder.weights.scaling.rows, (rows, rebuilt))
        for kind, z in enumerate((rebuilt, rows - rebuilt)):
            self.products[kind] += codes.T @ z
            lengths = np.stack([np.vecdot(view, view) for view in self._split(z)], axis=1)
            self.squares[kind] += (codes**2).T @ lengths
        self.firings += (codes != 0).sum(axis=0)
        self.power += (codes**2).sum(axis=0)
        views = self._split(rows)
        self.gram += [[np.vdot(a, b) if a.shape == b.shape else 0 for a in views] for b in views]

    def ratios(self, directions: Sequence[np.ndarray], own: int, other: int) -> np.ndarray:
        """(hidden, 2): each unit's two slopes in the view `other`, over those in the view `own`."""
        products, direction = self._split(self.products), directions[own]
        length = np.linalg.norm(direction, axis=1)
        own_slopes, other_products = np.vecdot(products[own], direction), products[other].copy()
        # The error is taken as it would be without this unit.
        own_slopes[1] += self.power * length**2
        other_products[1] += self.power[:, None] * directions[other]
        if self.gram[own, other] > _ALIGNED * np.sqrt(
            self.gram[own, own] * self.gram[other, other]
        ):
            slopes = np.vecdot(other_products, direction)
        else:
            # The unit's direction means nothing in the other view, so the best one there is used.
            # Leaving out each row's product with itself keeps noise from adding to its slope.
            signal = np.vecdot(other_products, other_products) - self.squares[..., other]
            slopes = length * np.sqrt(np.maximum(signal, 0))
        return (slopes / np.where(own_slopes > 0, own_slopes, np.nan)).T


def compare_views(coder: Coder, training: LazyArray, report: ProgressCallback) -> Sharing:
    """Apply latent scaling to random training rows, until an average unit has fired enough."""
    order, sums = host_generator(0, "sharing").permutation(len(training)), _LatentScaling(coder)
    for start in range(0, len(order), _ROWS_AT_ONCE):
        sums.add(widened(training[np.sort(chosen := order[start : start + _ROWS_AT_ONCE])]))
        if (done := sums.firings.mean() / _MEAN_FIRINGS) >= 1:
            break
        report(max(done, (start + len(chosen)) / len(order)))
    directions = coder.tiling.split_views(coder.dictionary / coder.weights.scaling.scale)
    norms = normalise(np.stack([np.linalg.norm(part, axis=1) for part in directions], axis=1))
    longest, ratios = norms.argmax(axis=1), np.zeros((len(norms), 2))
    for own in range(len(directions)):
        others = [sums.ratios(directions, own, k) for k in range(len(directions)) if k != own]
        ratios[longest == own] = np.max(others, axis=0)[longest == own]
    *_, second, first = np.sort(norms).T
    has_low_ratios = (ratios < (_RECONSTRUCTION_RATIO, _ERROR_RATIO)).all(axis=1)
    only_in = np.where((second < _NORM_RATIO * first) & has_low_ratios, longest, SHARED_UNIT)
    is_rare = sums.firings < _MIN_FIRINGS
    only_in[is_rare], ratios[is_rare] = RARE_UNIT, np.nan
    return Sharing(np.float32(norms), np.float32(ratios), only_in.astype(np.int32))


def unit_columns(sharing: Sharing, views: Sequence[str]) -> dict[str, np.ndarray]:
    """A crosscoder's further columns of units.csv."""
    names = [*(f"norm_{view}" for view in views), "reconstruction_ratio", "error_ratio"]
    values = np.c_[sharing.norms, sharing.ratios].astype(float).round(4)
    only_in = np.array([*views, "", ""])[sharing.only_in]  # Shared and rare units are negative.
    return {"only_in": only_in} | dict(zip(names, values.T, strict=True))


def describe(sharing: Sharing, views: Sequence[str]) -> Analysis:
    kinds = [(SHARED_UNIT, "shared", "shared_units")]
    kinds += [(k, f"only in {view}", f"units_only_in_{view}") for k, view in enumerate(views)]
    columns, points, phrases = dict[str, float](), {}, []
    for number, label, column in kinds:
        ratios = sharing.ratios[sharing.only_in == number].clip(-0.5, 1.5)
        columns[column], points[label] = len(ratios), (ratios[:, 0], ratios[:, 1])
        phrases.append(f"{len(ratios):,} {'is' if len(ratios) == 1 else 'are'} {label}")
    if rare := np.sum(sharing.only_in == RARE_UNIT):
        phrases.append(f"and {rare:,} fire too rarely to tell")
    findings = [f"Of the units, {', '.join(phrases)}."]
    if not columns["shared_units"]:
        findings.append("No unit is shared. Check that each row is of one example in all views.")
    plot = panels.curves("Latent scaling", "reconstruction ratio", "error ratio", points, dots=True)
    return Analysis(columns, {"latent_scaling": plot}, findings)
