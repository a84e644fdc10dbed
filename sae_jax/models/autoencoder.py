"""One-layer autoencoders and the KL-sparse cost."""

import functools
import math
from typing import cast

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from sae_jax.models.networks import ACTIVATIONS, Layer, dense, initializer, output_loss
from sae_jax.optimize.process import Terms, total

Params = dict[str, Layer]
"""`encoder` and `decoder`, each a `Layer`; a tied decoder has no kernel of its own."""


def _margins(mean: jax.Array) -> tuple[float, float]:
    """How near to 0, and to 1, a mean activation is still held well enough for a logarithm."""
    return 1e-12, max(1e-12, 8 * float(jnp.finfo(mean.dtype).eps))


def _log_with_slope(x: jax.Array, margin: float) -> jax.Array:
    """log(x), continued along its tangent near zero, where clipping would erase the gradient."""
    small = x < margin
    return jnp.log(jnp.where(small, margin, x)) + jnp.where(small, x / margin - 1, 0)


def _nearness(x: jax.Array, margin: float) -> jax.Array:
    """From 0 at the margin to 1 at half of it. The gradient of `clip` takes four more kernels."""
    return jnp.where(x < margin / 2, 1, jnp.where(x < margin, 2 - 2 / margin * x, 0))


@jax.jit
def kl_sparsity(activations: jax.Array, rho: ArrayLike) -> jax.Array:
    """The sum over units of KL(rho || mean activation), for activations of shape (n, units).

    The value and the gradient stay finite for dead and saturated units.

    >>> round(float(kl_sparsity(jnp.full((4, 2), 0.5), 0.1)), 4)
    0.7361
    """
    chex.assert_rank(activations, 2)
    mean = activations.mean(axis=0)
    low, high = _margins(mean)
    on = xlogy(rho, rho) - rho * _log_with_slope(mean, low)
    off = xlogy(1 - rho, 1 - rho) - (1 - rho) * _log_with_slope(1 - mean, high)
    return jnp.sum(on + off)


def sigmoid_kl_sparsity(
    activations: jax.Array, preactivation: jax.Array, rho: ArrayLike
) -> jax.Array:
    """`kl_sparsity` of sigmoid units whose mean pre-activation is `preactivation`.

    Far enough out, a sigmoid's own slope rounds to zero and hides the penalty's gradient. The
    exact penalty is linear in the pre-activation there, so `preactivation` carries it on.
    """
    mean = activations.mean(axis=0)
    low, high = _margins(mean)
    dead = _nearness(mean, low) * jax.nn.relu(math.log(low) - preactivation)
    saturated = _nearness(1 - mean, high) * jax.nn.relu(math.log(high) + preactivation)
    return kl_sparsity(activations, rho) + jnp.sum(rho * dead + (1 - rho) * saturated)


class Autoencoder(nn.Module):
    """Gives the codes, and the decoder's output before any activation."""

    hidden: int
    activation: str = "sigmoid"
    tied: bool = False
    start_for: str = "linear"
    """The activation whose initialiser the kernels get."""

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        encoder = dense(self.hidden, "encoder", initializer(self.start_for))
        codes = ACTIVATIONS[self.activation](encoder(x))
        if not self.tied:
            return codes, dense(x.shape[-1], "decoder", initializer(self.start_for))(codes)
        bias = self.param("decoder", lambda _: {"bias": jnp.zeros(x.shape[-1], x.dtype)})["bias"]
        return codes, codes @ encoder.variables["params"]["kernel"].T + bias


def init_autoencoder(
    key: jax.Array, inputs: int, hidden: int, *, tied: bool = False, start_for: str = "linear"
) -> Params:
    """Fresh parameters: Glorot uniform kernels and zero biases."""
    module = Autoencoder(hidden, tied=tied, start_for=start_for)
    return dict(module.init(key, jnp.zeros((1, inputs)))["params"])


def autoencode(
    params: Params, x: jax.Array, activation: str = "sigmoid"
) -> tuple[jax.Array, jax.Array]:
    """The codes of `x`, and the decoder's output before any activation."""
    tied = "kernel" not in params["decoder"]
    module = Autoencoder(len(params["encoder"]["bias"]), activation, tied)
    return cast(tuple[jax.Array, jax.Array], module.apply({"params": params}, x))


def decoder_of(params: Params) -> Layer:
    return {"kernel": params["encoder"]["kernel"].T} | params.get("decoder", {})


def sparsity(params: Params, x: jax.Array, codes: jax.Array, rho: ArrayLike) -> jax.Array:
    """The KL penalty on the sigmoid `codes` of `x`."""
    preactivation = x.mean(axis=0) @ params["encoder"]["kernel"] + params["encoder"]["bias"]
    return sigmoid_kl_sparsity(codes, preactivation, rho)


def squared_error(reconstruction: jax.Array, x: jax.Array) -> jax.Array:
    return 0.5 * jnp.sum((reconstruction - x) ** 2) / len(x)


def reconstruction_loss(outputs: jax.Array, x: jax.Array, bounded: bool) -> jax.Array:
    """Summed over an example: cross-entropy for values in [0, 1], else squared error."""
    return output_loss("cross_entropy" if bounded else "squared", outputs, x).sum() / len(x)


def squared_weights(params: Params) -> jax.Array:
    kernels = [layer["kernel"] for layer in params.values() if "kernel" in layer]
    return 0.5 * optax.tree.norm(kernels, squared=True)


def sparse_terms(
    params: Params,
    x: jax.Array,
    rho: ArrayLike,
    beta: ArrayLike,
    weight_decay: ArrayLike,
    decoder: str,
) -> Terms:
    """The three terms of `sparse_cost`."""
    chex.assert_shape(x, (None, len(params["encoder"]["kernel"])))
    codes, outputs = autoencode(params, x)
    return {
        "reconstruction": squared_error(ACTIVATIONS[decoder](outputs), x),
        "weight_decay": squared_weights(params) * weight_decay,
        "sparsity": sparsity(params, x, codes, rho) * beta,
    }


@functools.partial(jax.jit, static_argnames="decoder")
def sparse_cost(
    params: Params,
    x: jax.Array,
    *,
    rho: ArrayLike,
    beta: ArrayLike,
    weight_decay: ArrayLike,
    decoder: str = "linear",
) -> jax.Array:
    """The sparse autoencoder's cost on the rows of `x`:

        mean(|x_hat - x|^2) / 2 + weight_decay (|W1|^2 + |W2|^2) / 2 + beta sum KL(rho || rho_hat)

    `rho_hat` is each sigmoid unit's mean activation over all of `x`, and the `decoder` is `linear`
    or `sigmoid`. See Ng, "Sparse autoencoder", CS294A lecture notes (2011).

    >>> params = jax.tree.map(jnp.zeros_like, init_autoencoder(jax.random.key(0), 4, 3))
    >>> float(sparse_cost(params, jnp.ones((5, 4)), rho=0.5, beta=3.0, weight_decay=1e-4))
    2.0
    """
    return total(sparse_terms(params, x, rho, beta, weight_decay, decoder))


sparse_cost_and_grad = jax.jit(jax.value_and_grad(sparse_cost), static_argnames="decoder")
"""`sparse_cost` and its gradient with respect to `params`."""
