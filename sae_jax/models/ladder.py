"""The ladder network of Rasmus et al., "Semi-supervised learning with ladder networks" (2015).

A noisy encoder classifies, and a decoder with a lateral connection at every layer denoises. Only
the input's reconstruction is scored: the paper finds that nearly as good as scoring every layer,
and it saves the clean pass, a third of the work.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Collection
from jax.typing import ArrayLike

from sae_jax.models import networks
from sae_jax.models.networks import Layer

Params = Collection
"""Linen's tree: a layer under some names, and an array under others."""
_EPSILON = 1e-5


def _moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each column's mean and reciprocal deviation."""
    mean = x.mean(axis=0)
    return mean, jax.lax.rsqrt(jnp.mean((x - mean) ** 2, axis=0) + _EPSILON)


def _normalise(x: jax.Array) -> jax.Array:
    mean, gain = _moments(x)
    return (x - mean) * gain


class Combinator(nn.Module):
    """Shrinks each noisy unit toward a mean, both set by the signal from above."""

    @nn.compact
    def __call__(self, lateral: jax.Array, above: jax.Array) -> jax.Array:
        def curve(name: str) -> jax.Array:
            height, slope, shift, tilt, level = (
                self.param(f"{name}{i}", nn.initializers.constant(i == 1, float), above.shape[1:])
                for i in range(5)
            )
            return height * jax.nn.sigmoid(slope * above + shift) + tilt * above + level

        mean = curve("mean")
        return (lateral - mean) * curve("trust") + mean


class Ladder(nn.Module):
    """`widths` runs from the input through the hidden layers to the classes."""

    widths: Sequence[int]

    @nn.compact
    def __call__(
        self, x: jax.Array, key: jax.Array, noise: ArrayLike
    ) -> tuple[jax.Array, jax.Array]:
        """The logits of a noisy pass, and the denoised input."""

        def add_noise(value: jax.Array, level: int) -> jax.Array:
            # The sum of two uniforms is near enough to Gaussian, at a fraction of the cost.
            bits = jax.random.bits(jax.random.fold_in(key, level), value.shape, jnp.uint32)
            both = ((bits >> 16) + (bits & 0xFFFF)).astype(jnp.int32).astype(value.dtype)
            return value + noise * 6**0.5 * (both / 0xFFFF - 1)

        def dense(value: jax.Array, width: int, name: str) -> jax.Array:
            return _normalise(networks.dense(width, name, use_bias=False)(value))

        laterals = [add_noise(x, 0)]
        signal = laterals[0]
        for level, width in enumerate(self.widths[1:], start=1):
            laterals.append(add_noise(dense(signal, width, f"up{level}"), level))
            shifted = laterals[-1] + self.param(f"shift{level}", nn.initializers.zeros, (width,))
            signal = jax.nn.relu(shifted)
        logits = shifted * self.param("gain", nn.initializers.ones, (self.widths[-1],))

        signal = Combinator()(laterals.pop(), _normalise(jax.nn.softmax(logits)))
        for level in reversed(range(len(laterals))):
            signal = Combinator()(
                laterals[level], dense(signal, self.widths[level], f"down{level}")
            )
        return logits, signal


def to_layers(params: Params, x: jax.Array) -> list[Layer]:
    """The clean encoder as a plain ReLU network, with its normalisation measured on `x`."""
    layers = []
    for level in range(1, 1 + sum(name.startswith("up") for name in params)):
        kernel = params[f"up{level}"]["kernel"]
        x = x @ kernel
        mean, gain = _moments(x)
        layers.append({"kernel": kernel * gain, "bias": params[f"shift{level}"] - mean * gain})
        x = jax.nn.relu(x * gain + layers[-1]["bias"])
    return [*layers[:-1], {name: value * params["gain"] for name, value in layers[-1].items()}]
