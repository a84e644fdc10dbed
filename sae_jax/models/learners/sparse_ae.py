"""The KL-sparse autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from sae_jax.models.autoencoder import Params, init_autoencoder, sparse_terms
from sae_jax.models.learner import Learner, unitwise
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import Terms
from sae_jax.settings import Scalar, setting


@dataclasses.dataclass(frozen=True)
class KLSparseAutoencoder(Learner):
    """Sigmoid codes and an untied decoder, on `sparse_cost`:

        mean(|x_hat - x|^2) / 2 + weight_decay (|W1|^2 + |W2|^2) / 2 + beta sum KL(rho || rho_hat)

    See Ng, "Sparse autoencoder", CS294A lecture notes (2011).
    """

    rho: Scalar = setting(0.02, "Target mean activation.", traced=True, above=0, below=1)
    beta: Scalar = setting(3.0, "Weight of the KL penalty.", traced=True, at_least=0)
    weight_decay: Scalar = setting(0.003, "Weight of the squared kernels.", traced=True, at_least=0)
    decoder: str = setting("linear", "The decoder's output.", choices=("linear", "sigmoid"))
    solvers = ("lbfgs", "adam")
    rate = 0.02

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        params = init_autoencoder(key, x.shape[1], self.hidden)
        # Units that start at their target rate skip the long first descent of the KL term.
        params["encoder"]["bias"] += logit(self.rho)
        return params

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(preactivation)

    def decode(self, params: Params, codes: jax.Array) -> jax.Array:
        outputs = super().decode(params, codes)
        return jnp.tanh(outputs / 2) / 2 if self.decoder == "sigmoid" else outputs

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        if self.decoder == "sigmoid":
            # Centred patches are shifted into the sigmoid's range, and the biases to match.
            kernel, bias = params["encoder"]["kernel"], params["encoder"]["bias"]
            params = params | {"encoder": {"kernel": kernel, "bias": bias - kernel.sum(axis=0) / 2}}
            x = x + 0.5
        return sparse_terms(params, x, self.rho, self.beta, self.weight_decay, self.decoder)


LEARNER = KLSparseAutoencoder
