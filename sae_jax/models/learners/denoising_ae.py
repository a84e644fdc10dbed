"""The denoising autoencoder."""

import dataclasses

import jax

from sae_jax.models.autoencoder import (
    Params,
    autoencode,
    init_autoencoder,
    squared_error,
    squared_weights,
)
from sae_jax.models.learner import Learner
from sae_jax.ops.random import mask_out
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, setting


@dataclasses.dataclass(frozen=True)
class DenoisingAutoencoder(Learner):
    """A tied ReLU autoencoder that restores rows from masked copies:

        mean(|decode(encode(mask(x))) - x|^2) / 2 + weight_decay |W|^2 / 2

    See Vincent et al., "Extracting and composing robust features with denoising autoencoders"
    (2008).
    """

    corruption: Scalar = setting(
        0.5, "Share of inputs that are masked.", traced=True, at_least=0, below=1
    )
    weight_decay: Scalar = setting(0.003, "Weight of the squared kernels.", traced=True, at_least=0)

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return init_autoencoder(key, x.shape[1], self.hidden, tied=True)

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        masked = mask_out(key, x, self.corruption) / (1 - self.corruption)
        return {
            "reconstruction": squared_error(autoencode(params, masked, "relu")[1], x),
            "weight_decay": self.weight_decay * squared_weights(params),
        }


LEARNER = DenoisingAutoencoder
