"""From normalised patches to the activations that are pooled."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import unit_columns
from sae_jax.models.learner import Learner, is_affine, is_unitwise
from sae_jax.models.networks import Layer
from sae_jax.ops.compiler import exact_dot
from sae_jax.settings import ComponentConfig, Config, Scalar


def soft_threshold(responses: jax.Array, threshold: Scalar) -> list[jax.Array]:
    """max(0, z - threshold) and max(0, -z - threshold), of the responses of unit-length filters.

    See Coates and Ng, "The importance of encoding versus training with sparse coding and vector
    quantization" (2011).
    """
    return [jax.nn.relu(responses - threshold), jax.nn.relu(-responses - threshold)]


def triangle(distances: jax.Array) -> jax.Array:
    """max(0, mean_k d_k - d_j), of a patch's distances to the filters.

    See Coates, Ng and Lee, "An analysis of single-layer networks in unsupervised feature learning"
    (2011).
    """
    return jax.nn.relu(distances.mean(axis=-1, keepdims=True) - distances)


def signs_of(encoder: str) -> int:
    """How many activations each filter gives."""
    return 2 if encoder == "soft_threshold" else 1


class Whitening(NamedTuple):
    mean: jax.Array
    matrix: jax.Array

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def __call__(
        self, patches: jax.Array, product: Callable[[jax.Array, jax.Array], jax.Array] = exact_dot
    ) -> jax.Array:
        return product(patches - self.mean, self.matrix)

    def folded_into(self, layer: Layer) -> Layer:
        """Return one layer that whitens and then applies `layer`."""
        kernel = exact_dot(self.matrix, layer["kernel"])
        return {"kernel": kernel, "bias": layer["bias"] - exact_dot(self.mean, kernel)}


class PatchCode(Config):
    """How a patch is encoded: by the learner's `own` code, `soft_threshold` or `triangle`."""

    encoder: str
    learner: ComponentConfig[Learner] | None
    threshold: float | None

    @property
    def unitwise(self) -> bool:
        return is_unitwise(self.learner.build()) if self.learner else self.encoder != "triangle"

    def layer(self, params: Params, scale: Scalar) -> Layer:
        """Return the layer whose output `maps` needs. A soft threshold is in units of `scale`."""
        kernel, bias = params["encoder"]["kernel"], params["encoder"]["bias"]
        if self.encoder == "soft_threshold":
            kernel, bias = unit_columns(kernel) / scale, jnp.zeros_like(bias)
        elif self.encoder == "triangle":
            kernel, bias = -2 * kernel, jnp.sum(kernel**2, axis=0)
        return {"kernel": kernel, "bias": bias}

    def maps(
        self, params: Params, whitened: jax.Array, units: Layer, preactivation: jax.Array
    ) -> list[jax.Array]:
        """Return the activations, one array for each sign. `units` is these filters' `encoder`."""
        if self.threshold is not None:
            return soft_threshold(preactivation, self.threshold)
        if self.learner is None:
            squares = preactivation + jnp.sum(whitened**2, axis=-1, keepdims=True)
            return [triangle(jnp.sqrt(jnp.maximum(squares, 0)))]
        learner = self.learner.build()
        if is_affine(learner):
            codes = learner.activate(units, preactivation.reshape(-1, preactivation.shape[-1]))
        else:
            codes = learner.encode(params, whitened.reshape(-1, whitened.shape[-1]))
        return [codes.reshape(preactivation.shape)]
