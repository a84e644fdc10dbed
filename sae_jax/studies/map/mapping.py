"""A saved mapping: a network, a kernel or a linear map, or a blend of them."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import ImageSchema, Schema
from sae_jax.models import encoders, networks
from sae_jax.models.encoders import Network
from sae_jax.models.linear import Affine
from sae_jax.ops import kernels
from sae_jax.ops.batches import in_batches
from sae_jax.ops.scaling import Scaling
from sae_jax.settings import Config
from sae_jax.studies.predictor import Predictor, ViewEncoder


class Mapping(NamedTuple):
    """Layers, on the rows themselves or on their similarities to a kernel's landmarks."""

    network: encoders.NetworkWeights
    basis: kernels.Basis | None = None


class Linear(NamedTuple):
    """Ridge regression, with the scalings that suited it."""

    scalings: list[Scaling]
    affine: Affine


class Weights(NamedTuple):
    scalings: list[Scaling]
    mapping: Mapping
    linear: Linear | None = None
    linear_share: float = 0.0
    blended: Mapping | None = None
    blend: float = 0.0


class Form(Config):
    network: Network | None
    """None for the closed forms, which have one layer."""
    bounded: bool

    def features(self, mapping: Mapping, x: jax.Array) -> jax.Array:
        if self.network is not None:
            return self.network.last_hidden(mapping.network, x)
        return x if mapping.basis is None else kernels.similarities(x, "rbf", mapping.basis)

    def head(self, layer: networks.Layer, features: jax.Array) -> jax.Array:
        """The scaled second view. Pixels stay in [0, 1]: by a network's sigmoid, or by clipping."""
        features = features @ layer["basis"] if "basis" in layer else features
        outputs = features @ layer["kernel"] + layer["bias"]
        if not self.bounded:
            return outputs
        return jax.nn.sigmoid(outputs) if self.network else jnp.clip(outputs, 0, 1)

    def outputs(self, mapping: Mapping, x: jax.Array) -> jax.Array:
        return self.head(mapping.network.layers[-1], self.features(mapping, x))


def _features(model: tuple[Form, Mapping], x: jax.Array) -> jax.Array:
    return model[0].features(model[1], x)


def _head(model: tuple[Form, networks.Layer], features: jax.Array) -> jax.Array:
    return model[0].head(model[1], features)


def _outputs(model: tuple[Form, Mapping], x: jax.Array) -> jax.Array:
    return model[0].outputs(model[1], x)


def in_units(scaled: np.ndarray, scaling: Scaling, target: Schema) -> np.ndarray:
    """Predictions in the target's units and shape, which for bytes are [0, 1]."""
    if isinstance(target, ImageSchema):
        scaled = scaled.clip(0, 1)
    is_bytes = isinstance(target, ImageSchema) and target.bytes
    return (scaled if is_bytes else scaling.restore(scaled)).reshape(len(scaled), *target.shape)


def error_unit(scaling: Scaling, target: Schema) -> float:
    """The squared error, in the target's units, that a network's validation score counts as 1."""
    is_bytes = isinstance(target, ImageSchema) and target.bytes
    return 1.0 if is_bytes else float(scaling.scale.max()) ** 2


def truth_of(y: np.ndarray) -> np.ndarray:
    return y / np.float32(255) if y.dtype == np.uint8 else y


@dataclasses.dataclass(frozen=True)
class Mapper(Predictor):
    form: Form
    weights: Weights
    target: Schema

    @property
    def shares(self) -> dict[str, float]:
        return {"linear_share": self.weights.linear_share, "blend": self.weights.blend}

    def encoder(self, view: int) -> ViewEncoder[tuple[Form, Mapping]]:
        mapping = self.weights.mapping
        is_linear = self.form.network is None and mapping.basis is None
        return ViewEncoder(
            self.weights.scalings[0], None if is_linear else _features, (self.form, mapping)
        )

    def head(self, features: np.ndarray) -> np.ndarray:
        scaled = in_batches(_head, (self.form, self.weights.mapping.network.layers[-1]), features)
        return in_units(scaled, self.weights.scalings[1], self.target)

    def blended(self, x: np.ndarray) -> dict[str, np.ndarray]:
        w, others = self.weights, {}
        if w.linear is not None:
            scaled = w.linear.affine(w.linear.scalings[0].rows(x))
            others["linear_share"] = in_units(scaled, w.linear.scalings[1], self.target)
        if w.blended is not None:
            kernel = self.form.replace(network=None), w.blended
            scaled = in_batches(_outputs, kernel, x, prepare=w.scalings[0].rows)
            others["blend"] = in_units(scaled, w.scalings[1], self.target)
        return others
