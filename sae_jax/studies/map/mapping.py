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
from sae_jax.studies.study import Predictor


class Mapping(NamedTuple):
    """Layers, on the rows themselves or on their similarities to a kernel's landmarks."""

    network: encoders.Weights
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


def truth_of(y: np.ndarray) -> np.ndarray:
    return y / np.float32(255) if y.dtype == np.uint8 else y


@dataclasses.dataclass(frozen=True)
class Mapper(Predictor):
    form: Form
    weights: Weights
    target: Schema

    def encode(self, x: jax.Array, view: int) -> jax.Array:
        rows = self.weights.scalings[0].traced(x.reshape(len(x), -1))
        return self.form.features(self.weights.mapping, rows)

    def features(self, x: np.ndarray, view: int) -> np.ndarray:
        mapping, scaling = self.weights.mapping, self.weights.scalings[0]
        if self.form.network is None and mapping.basis is None:
            return scaling.rows(x)
        return in_batches(_features, (self.form, mapping), x, prepare=scaling.rows)

    def outputs(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        w = self.weights
        scaled = in_batches(_head, (self.form, w.mapping.network.layers[-1]), features)
        outputs = in_units(scaled, w.scalings[1], self.target)
        if w.linear is not None:
            scaled = w.linear.affine(w.linear.scalings[0].rows(x))
            outputs = outputs + w.linear_share * (
                in_units(scaled, w.linear.scalings[1], self.target) - outputs
            )
        if w.blended is not None:
            kernel = self.form.replace(network=None), w.blended
            scaled = in_batches(_outputs, kernel, x, prepare=w.scalings[0].rows)
            outputs = outputs + w.blend * (in_units(scaled, w.scalings[1], self.target) - outputs)
        return outputs
