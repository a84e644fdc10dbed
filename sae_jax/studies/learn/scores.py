"""The scores of `learn`, and the measures by which it compares dictionaries."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln

from sae_jax.reporting.metrics import SquaredError
from sae_jax.reporting.panels import Panel

_MATCHED_UNITS = 4096


class Analysis(NamedTuple):
    """What one analysis of a trial adds to results.csv and to the report."""

    columns: dict[str, float]
    panels: dict[str, Panel]
    findings: list[str]


class UnexplainedVariance(SquaredError):
    """FVU: the pooled squared error over the pooled variance about each column's mean."""

    name = "fvu"
    criterion = "val_bits"
    beside = ("l0", "dead_units", "val_bits")
    optional_scores = ("test_ce_increase", "test_kl", "test_output_fvu")
    traded = ("active", "l1")

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Each example's squared error and variance, from arrays of (examples, tiles, columns)."""
        centre = truth.mean(axis=(0, 1), dtype=np.float64)
        sums = np.empty((len(truth), 2))
        for start in range(0, len(truth), step := max(1, 2**20 // truth[0].size)):
            rows, part = np.float64(truth[start : start + step]), slice(start, start + step)
            for column, gaps in enumerate((rows - outputs[part], rows - centre)):
                sums[part, column] = np.einsum("nrc,nrc->n", gaps, gaps)
        return sums

    def value(self, sums: np.ndarray) -> np.ndarray:
        """The FVU is 1 if the rows do not vary at all."""
        error, variance = sums[..., 0], sums[..., 1]
        return np.divide(error, variance, out=np.ones_like(error), where=variance > 0)


def description_bits(fvu: float, l0: float, hidden: int, inputs: int) -> float:
    """A row's description length as a code and a Gaussian residual, minus that with no code.

    The code names `l0` of the `hidden` units, and gives each value to the residual's precision.
    So a denser code wins only if its smaller error pays for its extra entries.

    >>> description_bits(1.0, 0, 100, 10)
    0.0
    """
    fvu = max(fvu, 1e-12)
    indices = (gammaln(hidden + 1) - gammaln(hidden - l0 + 1) - gammaln(l0 + 1)) / math.log(2)
    signal = max(1 - fvu, 0) * inputs / (fvu * l0) if l0 else 0
    return float(indices + l0 / 2 * math.log2(1 + signal) + inputs / 2 * math.log2(fvu))


def normalise(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)


def agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The mean cosine of the best one-to-one match of two dictionaries' rows.

    Matching takes cubic time, so only evenly spaced rows of a large `first` are matched.
    """
    first = first[:: -(-len(first) // _MATCHED_UNITS)]
    cosines = normalise(first) @ normalise(second).T
    return float(cosines[linear_sum_assignment(cosines, maximize=True)].mean())
