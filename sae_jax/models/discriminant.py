"""A classifier that rests on a few columns of each view, after DIABLO (Singh et al., 2019).

The classes are one more view, to which the others are linked far more than to each other. Linear
discriminant analysis then tells the classes from the views' sparse components.
"""

from collections.abc import Sequence

import numpy as np

from sae_jax.models import canonical
from sae_jax.models.linear import Affine
from sae_jax.resources import blas_threads

_LINK = 0.1
_MOST_COMPONENTS = 10
_SHRINKAGE = 0.1
"""How far the scores' within-class covariance is shrunk towards its diagonal."""


def sparse_maps(
    x: np.ndarray, labels: np.ndarray, widths: Sequence[int], keeps: Sequence[int], rounds: int
) -> np.ndarray:
    """Return the maps from `x` to every view's components, as (keeps, columns, scores)."""
    from scipy.linalg import block_diag

    one_hot = np.float64(labels[:, None] == np.unique(labels))
    views = np.split(x - x.mean(axis=0, dtype=float), np.cumsum(widths[:-1]), axis=1)
    views.append((one_hot - one_hot.mean(axis=0)) / (one_hot.std(axis=0) + 1e-30))
    links = _LINK * (1 - np.eye(len(views)))
    links[-1, :-1] = links[:-1, -1] = 1
    variants = canonical.ProblemBatch(
        [np.ones((len(keeps), 1))] * len(views),
        [*[np.array(keeps)] * len(widths), None],
        [None] * len(views),
    )
    components = int(np.clip(one_hot.shape[1] - 1, 1, _MOST_COMPONENTS))
    with blas_threads(0):
        found, _ = canonical.alternate(views, variants, components, rounds, links)
    return np.array([block_diag(*(own.maps[n].T for own in found[:-1])) for n in range(len(keeps))])


def discriminant(x: np.ndarray, maps: np.ndarray, labels: np.ndarray, classes: int) -> Affine:
    """Fit linear discriminant analysis on `x @ maps`, and return its map from `x` to logits."""
    scores, counts = (x - (mean := x.mean(axis=0))) @ maps, np.bincount(labels, minlength=classes)
    centres = (labels == np.arange(classes)[:, None]) @ scores / np.maximum(counts, 1)[:, None]
    within = np.atleast_2d(np.cov((scores - centres[labels]).T))
    within += np.diag(_SHRINKAGE * np.diag(within) + 1e-6 * scores.var(axis=0).mean() + 1e-30)
    slopes = np.linalg.solve(within, centres.T)
    bias = np.log((counts + 1e-6) / len(x)) - np.vecdot(centres, slopes.T) / 2
    return Affine(kernel := maps @ slopes, bias - mean @ kernel)
