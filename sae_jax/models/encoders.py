"""A network: dense layers, after a user's own Linen encoder if there is one."""

import inspect
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import VariableDict

from sae_jax.kernels.blocks import block_rows
from sae_jax.models import networks
from sae_jax.models.networks import DropoutNoise, Layer
from sae_jax.settings import ComponentConfig, Config, Registry, not_none

ENCODERS = Registry[nn.Module]("encoder", nn.Module)


class NetworkWeights(NamedTuple):
    layers: list[Layer]
    encoder: VariableDict | None = None
    """The encoder's `params`, under that name."""
    statistics: VariableDict | None = None
    """Its other collections, such as `batch_stats`. No gradient moves them."""

    def with_statistics(self, statistics: VariableDict | None) -> NetworkWeights:
        return self._replace(statistics=statistics)


class NetworkArchitecture(Config):
    """A network's architecture: an optional encoder, and then dense layers.

    The encoder is given examples in their own `shape`, and `training` if it takes that argument.
    """

    encoder: ComponentConfig[nn.Module] | None
    shape: tuple[int, ...]
    widths: tuple[int, ...]
    """The widths of the hidden layers and then of the output."""
    activation: str

    @property
    def block_rows(self) -> int:
        """Rows to evaluate at once. An encoder's maps are taken to be 16 times its input."""
        return block_rows(max(*self.widths, 16 * math.prod(self.shape) if self.encoder else 0))

    def _module(self, training: bool) -> tuple[nn.Module, Callable[..., jax.Array]]:
        """Return the encoder, and a method for it that takes and returns flat rows."""

        def call(module: nn.Module, x: jax.Array) -> jax.Array:
            takes_mode = "training" in inspect.signature(module.__call__).parameters
            mode = {"training": training} if takes_mode else {}
            return module(x.reshape(len(x), *self.shape), **mode).reshape(len(x), -1)

        return not_none(self.encoder).build(), call

    def init(self, key: jax.Array) -> tuple[NetworkWeights, VariableDict | None]:
        """The weights to train, and the statistics beside them."""
        inputs, encoder, statistics = math.prod(self.shape), None, None
        if self.encoder is not None:
            module, call = self._module(training=False)
            own_key, x = jax.random.fold_in(key, 1), jnp.zeros((2, inputs))
            outputs, variables = module.init_with_output(own_key, x, method=call)
            inputs, statistics = outputs.shape[1], dict(variables)
            encoder = {"params": statistics.pop("params", {})}
        layers = networks.init_layers(key, [inputs, *self.widths], self.activation)
        return NetworkWeights(layers, encoder), statistics

    def train(
        self,
        weights: NetworkWeights,
        statistics: VariableDict | None,
        x: jax.Array,
        noise: DropoutNoise,
    ) -> tuple[jax.Array, VariableDict | None]:
        """The outputs of a training pass, and the statistics after it."""
        if self.encoder is not None:
            key = jax.random.fold_in(noise.key, len(self.widths))
            dropped = networks.drop(jax.random.fold_in(noise.key, 0), x, noise.input_dropout)
            module, call = self._module(training=True)
            variables = {**(weights.encoder or {}), **(statistics or {})}
            x, changed = module.apply(
                variables,
                dropped,
                method=call,
                rngs={"dropout": key},
                mutable=list(statistics or ()),
            )
            statistics, noise = dict(changed), noise._replace(input_dropout=0.0)
        return networks.forward(weights.layers, self.activation, x, noise), statistics

    def encoded(self, weights: NetworkWeights, x: jax.Array) -> jax.Array:
        """What the first dense layer reads."""
        if self.encoder is None:
            return x
        module, call = self._module(training=False)
        variables = {**(weights.encoder or {}), **(weights.statistics or {})}
        return jnp.asarray(module.apply(variables, x, method=call))

    def last_hidden(self, weights: NetworkWeights, x: jax.Array) -> jax.Array:
        x, hidden = self.encoded(weights, x), weights.layers[:-1]
        return networks.encode(hidden, self.activation, x) if hidden else x

    def outputs(self, weights: NetworkWeights, x: jax.Array) -> jax.Array:
        """Return the last layer's output, before any activation."""
        return networks.forward(weights.layers, self.activation, self.encoded(weights, x))
