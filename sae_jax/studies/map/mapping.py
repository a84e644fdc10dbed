"""The model that `map` leaves: a network, a kernel or a linear map, or a blend of them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import ImageSchema, Schema
from sae_jax.kernels.batches import in_batches
from sae_jax.models.encoders import NetworkArchitecture, NetworkWeights
from sae_jax.models.linear import Affine
from sae_jax.ops import nystrom
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import Config
from sae_jax.studies.predictor import Predictor, ViewEncoder
from sae_jax.studies.selection import Fitted


class RegressorWeights(NamedTuple):
    """Layers, which act on the rows themselves or on their similarities to a kernel's landmarks."""

    network: NetworkWeights
    basis: nystrom.KernelBasis | None = None


class RidgeWeights(NamedTuple):
    """Ridge regression, with the scalings of both views that suited it."""

    scalings: list[Scaling]
    affine: Affine


class MapWeights(NamedTuple):
    scalings: list[Scaling]
    mapping: RegressorWeights
    linear: RidgeWeights | None = None
    linear_share: float = 0.0
    blended: RegressorWeights | None = None
    """Kernel ridge regression, whose share is `blend`."""
    blend: float = 0.0


MapResult = Fitted[MapWeights, None]


class RegressorConfig(Config):
    network: NetworkArchitecture | None
    """None for the closed forms, which have one layer."""
    bounded: bool
    """Whether the targets are pixels, in [0, 1]."""


class Regressor(NamedTuple):
    """A function from the scaled first view to the scaled second view."""

    config: RegressorConfig
    weights: RegressorWeights

    def features(self, x: jax.Array) -> jax.Array:
        if self.config.network is not None:
            return self.config.network.last_hidden(self.weights.network, x)
        basis = self.weights.basis
        return x if basis is None else nystrom.similarities(x, "rbf", basis)

    def head(self, features: jax.Array) -> jax.Array:
        layer = self.weights.network.layers[-1]
        features = features @ layer["basis"] if "basis" in layer else features
        outputs = features @ layer["kernel"] + layer["bias"]
        if not self.config.bounded:
            return outputs
        return jax.nn.sigmoid(outputs) if self.config.network else jnp.clip(outputs, 0, 1)

    def outputs(self, x: jax.Array) -> jax.Array:
        return self.head(self.features(x))


def _is_bytes(target: Schema) -> bool:
    return isinstance(target, ImageSchema) and target.bytes


def in_target_units(scaled: np.ndarray, scaling: Scaling, target: Schema) -> np.ndarray:
    """Undo the target's scaling and flattening. Pixels that were bytes stay in [0, 1]."""
    scaled = scaled.clip(0, 1) if isinstance(target, ImageSchema) else scaled
    values = scaled if _is_bytes(target) else scaling.restore(scaled)
    return values.reshape(len(scaled), *target.shape)


def error_unit(scaling: Scaling, target: Schema) -> float:
    """Return the squared error, in the target's units, that early stopping counts as 1."""
    return 1.0 if _is_bytes(target) else float(scaling.scale.max()) ** 2


def truth_of(y: np.ndarray) -> np.ndarray:
    """Put targets in the units of the predictions."""
    return y / np.float32(255) if y.dtype == np.uint8 else y


@dataclasses.dataclass(frozen=True)
class MapPredictor(Predictor):
    config: RegressorConfig
    weights: MapWeights
    target: Schema

    @property
    def shares(self) -> dict[str, float]:
        return {"linear_share": self.weights.linear_share, "blend": self.weights.blend}

    def encoder(self, view: int) -> ViewEncoder[Regressor]:
        model = Regressor(self.config, self.weights.mapping)
        is_linear = self.config.network is None and model.weights.basis is None
        function = None if is_linear else Regressor.features
        return ViewEncoder(self.weights.scalings[0], function, model)

    def head(self, features: np.ndarray) -> np.ndarray:
        scaled = in_batches(Regressor.head, Regressor(self.config, self.weights.mapping), features)
        return in_target_units(scaled, self.weights.scalings[1], self.target)

    def blended(self, x: np.ndarray) -> dict[str, np.ndarray]:
        w, others = self.weights, {}
        if w.linear is not None:
            scaled = w.linear.affine(w.linear.scalings[0].rows(x))
            others["linear_share"] = in_target_units(scaled, w.linear.scalings[1], self.target)
        if w.blended is not None:
            kernel = Regressor(self.config.replace(network=None), w.blended)
            scaled = in_batches(Regressor.outputs, kernel, x, prepare=w.scalings[0].rows)
            others["blend"] = in_target_units(scaled, w.scalings[1], self.target)
        return others
