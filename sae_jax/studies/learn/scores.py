"""What `learn` scores by, and how it compares codes of different sparsity."""

import math

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln

from sae_jax.reporting.metrics import SquaredError

_MATCHED_UNITS = 4096


class UnexplainedVariance(SquaredError):
    """FVU: the pooled squared error over the pooled variance about each column's mean."""

    name = "fvu"
    criterion = "val_bits"
    beside = ("l0", "dead_units", "val_bits")
    in_model = ("test_ce_increase", "test_kl", "test_output_fvu")
    traded = ("active", "l1")

    def tally(self, outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Of (examples, rows in each, columns)."""
        centre = truth.mean(axis=(0, 1), dtype=np.float64)
        sums = np.empty((len(truth), 2))
        for start in range(0, len(truth), step := max(1, 2**20 // truth[0].size)):
            rows, part = np.float64(truth[start : start + step]), slice(start, start + step)
            for column, gaps in enumerate((rows - outputs[part], rows - centre)):
                sums[part, column] = np.einsum("nrc,nrc->n", gaps, gaps)
        return sums

    def value(self, sums: np.ndarray) -> np.ndarray:
        """Where the rows do not vary at all, nothing is explained."""
        error, variance = sums[..., 0], sums[..., 1]
        return np.divide(error, variance, out=np.ones_like(error), where=variance > 0)


def description_bits(fvu: float, l0: float, hidden: int, inputs: int) -> float:
    """The bits to send a row as a code and a Gaussian residual, less those to send it as it is.

    The code names `l0` of the `hidden` units, and gives each value to the residual's precision.
    A denser code thus wins only where its smaller error pays for its extra entries.

    >>> description_bits(1.0, 0, 100, 10)
    0.0
    """
    fvu = max(fvu, 1e-12)
    names = (gammaln(hidden + 1) - gammaln(hidden - l0 + 1) - gammaln(l0 + 1)) / math.log(2)
    signal = max(1 - fvu, 0) * inputs / (fvu * l0) if l0 else 0
    return float(names + l0 / 2 * math.log2(1 + signal) + inputs / 2 * math.log2(fvu))


def agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The mean cosine of the best one-to-one match of two dictionaries' rows.

    Of a large `first`, evenly spaced rows are matched, as time grows with the cube of their count.
    """
    first = first[:: -(-len(first) // _MATCHED_UNITS)]
    first, second = (
        d / (np.linalg.norm(d, axis=1, keepdims=True) + 1e-30) for d in (first, second)
    )
    cosines = first @ second.T
    return float(cosines[linear_sum_assignment(cosines, maximize=True)].mean())
