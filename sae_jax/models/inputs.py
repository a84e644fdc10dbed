"""Fixed transforms of a network's inputs. They help it train, and then fold into its layers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sae_jax.kernels.compiler import exact_dot
from sae_jax.models.encoders import NetworkWeights
from sae_jax.models.networks import Layer


class InputTransform(NamedTuple):
    """Computes `relu(hinges(x)) @ mixing - centre`, skipping any part that is None."""

    centre: jax.Array | None = None
    hinges: Layer | None = None
    mixing: jax.Array | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.hinges is not None and self.mixing is not None:
            hinged = jax.nn.relu(exact_dot(x, self.hinges["kernel"]) + self.hinges["bias"])
            x = exact_dot(hinged, self.mixing)
        return x if self.centre is None else x - self.centre

    def fold_into(self, weights: NetworkWeights) -> NetworkWeights:
        """Fold this transform into weights that were trained on it. Hinges need a ReLU network."""
        first, *others = weights.layers
        if self.centre is not None:
            first = first | {"bias": first["bias"] - exact_dot(self.centre, first["kernel"])}
        if self.hinges is None or self.mixing is None:
            return weights._replace(layers=[first, *others])
        first = first | {"kernel": exact_dot(self.mixing, first["kernel"])}
        return weights._replace(layers=[self.hinges, first, *others])


def centred(x: jax.Array) -> InputTransform:
    """Subtract the mean. With a large shared mean, Adam could take only small steps."""
    return InputTransform(x.mean(axis=0))


def binned(x: jax.Array, bins: int) -> InputTransform:
    """Each column, and beside it a ramp from 0 to 1 across each of its quantile bins.

    A network then finds steps and bends in one column as readily as a tree does. See Gorishniy
    et al., "On embeddings for numerical features in tabular deep learning" (2022).
    """
    edges = jnp.quantile(x, jnp.linspace(0, 1, bins + 1), axis=0, method="nearest")
    widths, columns = jnp.diff(edges, axis=0), jnp.eye(x.shape[1])
    # A ramp is the difference of two hinges, which would cancel to noise in a very narrow bin.
    slopes = jnp.where(widths > 0.01, 1 / jnp.maximum(widths, 0.01), 0).ravel()
    hinges = {
        "kernel": jnp.hstack([-columns, *[columns] * (bins + 2)]),
        "bias": jnp.pad(-edges.ravel(), (2 * len(columns), 0)),
    }
    below, above, *steps = jnp.split(jnp.eye(len(hinges["bias"])), bins + 3, axis=1)
    ramps = (jnp.hstack(steps[:-1]) - jnp.hstack(steps[1:])) * slopes
    inputs = InputTransform(None, hinges, jnp.hstack([above - below, ramps]))
    return inputs._replace(centre=inputs(x).mean(axis=0))
