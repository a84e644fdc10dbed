"""A saved model's mathematics, and the check of what it is given."""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from sae_jax.data import Schema, TableSchema
from sae_jax.data.lazy import Array, spans
from sae_jax.data.spelling import listed
from sae_jax.ops.batches import in_batches
from sae_jax.ops.scaling import Scaling

_FAR_ROW, _FAR_INPUT, _FEWEST_FOR_SPREAD = 10, 3, 32
"""A scaled training row has a root mean square of about 1."""


class ViewEncoder[P](NamedTuple):
    """A view's features are `function(params, scaled rows)` or, with no function, those rows."""

    scaling: Scaling
    function: Callable[[P, jax.Array], jax.Array] | None
    params: P


class Predictor:
    """It works on examples that the model's schemas have converted."""

    @property
    def examples_at_once(self) -> int:
        """How many examples' features to hold, on the way to their outputs."""
        return 4096

    @property
    def joins_views(self) -> bool:
        """Whether an example is all of its views, side by side."""
        return False

    @property
    def dictionary(self) -> np.ndarray | None:
        return None

    @property
    def shares(self) -> Mapping[str, float]:
        """Of each model in `blended`."""
        return {}

    def encoder(self, view: int) -> ViewEncoder:  # type: ignore[type-arg]
        raise NotImplementedError

    def head(self, features: np.ndarray) -> np.ndarray:
        """Class scores, or predictions in the target's units; by default, the features."""
        return features

    def probabilities(self, outputs: np.ndarray) -> np.ndarray:
        """From class scores. Under the SVM's squared hinge, a score estimates 2 p - 1."""
        shares = np.clip((np.float64(outputs) + 1) / 2, 1e-3, None)
        return shares / shares.sum(axis=1, keepdims=True)

    def blended(self, x: np.ndarray) -> Mapping[str, np.ndarray]:
        """The outputs of other models, which are mixed into the head's one after another."""
        return {}

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        """The features, as a pure function."""
        scaling, function, params = self.encoder(view)
        rows = scaling.traced(x.reshape(len(x), -1))
        return function(params, rows) if function else rows

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        """The same for any number of examples."""
        scaling, function, params = self.encoder(view)
        return (
            in_batches(function, params, x, prepare=scaling.rows) if function else scaling.rows(x)
        )

    def outputs(self, x: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        """Without `features`, only a block of them is held at once."""
        if features is None:
            starts = range(0, len(x) or 1, step := self.examples_at_once)
            blocks = (x[start : start + step] for start in starts)
            return np.concatenate(
                [self.outputs(block, self.features(block, 0)) for block in blocks]
            )
        outputs = self.head(features)
        for name, other in self.blended(x).items():
            outputs = outputs + self.shares[name] * (other - outputs)
        return outputs


def warn_if_far(x: Array, ids: Array | None, schema: Schema, scaling: Scaling) -> None:
    """Says which rows a model clips, or that they are unlike those that it was trained on."""
    if not (isinstance(schema, TableSchema) and len(x)):
        return
    free, columns = scaling.unbounded(), np.zeros(x.shape[1], bool)
    is_held, sizes, spreads = np.zeros(len(x), bool), np.zeros(len(x), np.float32), []
    for span in spans(x):
        z = free.rows(np.asarray(x[span]))
        sizes[span] = np.einsum("ij,ij->i", z, z) / z.shape[1]
        if np.isfinite(scaling.high).any():
            # A thousandth of the range allows for rounding.
            margin = (scaling.high - scaling.low) / 1000
            outside = (z < scaling.low - margin) | (z > scaling.high + margin)
            is_held[span], columns = outside.any(axis=1), columns | outside.any(axis=0)
        elif scaling.scale.ndim == 0 and len(z) >= _FEWEST_FOR_SPREAD:
            spreads.append(z[:256].var(axis=0).mean())

    def named(mask: np.ndarray) -> str:
        rows = np.flatnonzero(mask)
        first = rows[:10] + 1 if ids is None else np.asarray(ids[rows[:10]])
        shown = listed([*map(str, first), *["..."] * (len(rows) > 10)])
        return f"{len(rows):,} of {len(x):,} rows ({shown})"

    typical, spread = np.median(sizes) ** 0.5, np.median(spreads or 1) ** 0.5
    if is_held.any():
        names = listed([schema.names[j] for j in np.flatnonzero(columns)])
        fault = f"{named(is_held)} are clipped: column {names} is far outside its training range"
    elif len(x) >= _FEWEST_FOR_SPREAD and typical > _FAR_INPUT:
        fault = f"The input is {typical:.3g} times as far from the centre as the training rows were"
    elif spread < 1 / _FAR_INPUT:
        fault = f"The input varies only {spread:.2g} times as much as the training rows did"
    elif (is_far := sizes > _FAR_ROW**2).any():
        fault = f"{named(is_far)} are far from those that the model was trained on"
    else:
        return
    warnings.warn(f"{fault}. Check the input's units and source.", stacklevel=5)
