"""The forward pass of a trained model, and a warning for inputs unlike its training data."""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import TableSchema
from sae_jax.data.lazy import Array, row_blocks
from sae_jax.data.spelling import listed
from sae_jax.kernels.batches import in_batches
from sae_jax.ops.scaling import Scaling

# These limits apply to scaled rows, whose root mean square is about 1 in training.
_FAR_ROW, _FAR_INPUT = 10, 3
_FEWEST_FOR_SPREAD = 32


class ViewEncoder[P](NamedTuple):
    """A view's features are `function(params, scaled rows)` or, with no function, those rows."""

    scaling: Scaling
    function: Callable[[P, jax.Array], jax.Array] | None
    params: P


class Predictor:
    """Computes features and outputs from examples that the model's schemas have converted.

    A study's subclass defines `encoder`, and `head` if its outputs differ from its features.
    """

    @property
    def examples_at_once(self) -> int:
        """The number of examples whose features may be held in memory together."""
        return 4096

    @property
    def joins_views(self) -> bool:
        """Whether the input is all views side by side, as a crosscoder's is."""
        return False

    @property
    def dictionary(self) -> np.ndarray | None:
        """The decoder's directions, if it has any."""
        return None

    @property
    def shares(self) -> Mapping[str, float]:
        """The mixing weight of each model in `blended`."""
        return {}

    def encoder(self, view: int) -> ViewEncoder:  # type: ignore[type-arg]
        raise NotImplementedError

    def head(self, features: np.ndarray) -> np.ndarray:
        """Map features to class scores, or to predictions in the target's units."""
        return features

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """Map class scores to probabilities. By default they are an SVM's, and estimate 2 p - 1."""
        shares = np.clip((np.float64(outputs) + 1) / 2, 1e-3, None)
        return shares / shares.sum(axis=1, keepdims=True)

    def blended(self, x: np.ndarray) -> Mapping[str, np.ndarray]:
        """The outputs of other models, which are mixed into the head's one after another."""
        return {}

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        """Compute the features as a pure JAX function."""
        scaling, function, params = self.encoder(view)
        rows = scaling.traced(x.reshape(len(x), -1))
        return function(params, rows) if function else rows

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        """Compute the features in batches, for any number of examples."""
        scaling, function, params = self.encoder(view)
        if function is None:
            return scaling.rows(x)
        return in_batches(function, params, x, prepare=scaling.rows)

    def outputs(self, x: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        """Compute the outputs from the given `features` of `x`, or else a block at a time."""
        if features is None:
            starts = range(0, len(x) or 1, step := self.examples_at_once)
            blocks = (x[start : start + step] for start in starts)
            return np.concatenate([self.outputs(b, self.features(b, 0)) for b in blocks])
        outputs = self.head(features)
        for name, other in self.blended(x).items():
            outputs = outputs + self.shares[name] * (other - outputs)
        return outputs


def warn_if_far(x: Array, ids: Array | None, schema: TableSchema, scaling: Scaling) -> None:
    """Warn if `scaling` clips some rows, or if the rows are unlike those it was fitted on."""
    unclipped, columns = scaling.unbounded(), np.zeros(x.shape[1], bool)
    is_clipped, sizes, spreads = np.zeros(len(x), bool), np.zeros(len(x), np.float32), []
    for span in row_blocks(x):
        z = unclipped.rows(np.asarray(x[span]))
        sizes[span] = np.einsum("ij,ij->i", z, z) / z.shape[1]
        if np.isfinite(scaling.high).any():
            # A thousandth of the range allows for rounding.
            margin = (scaling.high - scaling.low) / 1000
            outside = (z < scaling.low - margin) | (z > scaling.high + margin)
            is_clipped[span], columns = outside.any(axis=1), columns | outside.any(axis=0)
        elif scaling.scale.ndim == 0 and len(z) >= _FEWEST_FOR_SPREAD:
            spreads.append(z[:256].var(axis=0).mean())

    def which_rows(mask: np.ndarray) -> str:
        rows = np.flatnonzero(mask)
        first = rows[:10] + 1 if ids is None else np.asarray(ids[rows[:10]])
        shown = listed([*map(str, first), *["..."] * (len(rows) > 10)])
        return f"{len(rows):,} of {len(x):,} rows ({shown})"

    typical, spread = np.median(sizes) ** 0.5, np.median(spreads or 1) ** 0.5
    if is_clipped.any():
        names = listed([schema.names[j] for j in np.flatnonzero(columns)])
        fault = f"{which_rows(is_clipped)} are clipped: "
        fault += f"column {names} is far outside its training range"
    elif len(x) >= _FEWEST_FOR_SPREAD and typical > _FAR_INPUT:
        fault = f"The input is {typical:.3g} times as far from the centre as the training rows were"
    elif spread < 1 / _FAR_INPUT:
        fault = f"The input varies only {spread:.2g} times as much as the training rows did"
    elif (is_far := sizes > _FAR_ROW**2).any():
        fault = f"{which_rows(is_far)} are far from those that the model was trained on"
    else:
        return
    warnings.warn(f"{fault}. Check the input's units and source.", stacklevel=5)
