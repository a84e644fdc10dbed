"""One-layer autoencoders, and the sparse autoencoder's cost with its KL penalty."""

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


class Autoencoder(nn.Module):
    """Returns the codes, and the decoder's output before any activation."""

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
    """Draw the parameters of a one-layer autoencoder: Glorot uniform kernels and zero biases.

    Args:
        key: A JAX random key.
        inputs: The number of input columns.
        hidden: The number of hidden units.
        tied: Whether the decoder uses the encoder's transposed kernel, and has none of its own.
        start_for: The activation that the kernels should suit. `sigmoid` makes them four times as
            large.

    Returns:
        A dict with the layers `encoder` and `decoder`, each a dict with a `kernel` and a `bias`.
        The encoder's kernel is (inputs, hidden), and the decoder's is (hidden, inputs).
    """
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
    """Return the decoder. A tied one gets the encoder's transposed kernel."""
    return {"kernel": params["encoder"]["kernel"].T} | params.get("decoder", {})


def squared_error(reconstruction: jax.Array, x: jax.Array) -> jax.Array:
    return 0.5 * jnp.sum((reconstruction - x) ** 2) / len(x)


def reconstruction_loss(outputs: jax.Array, x: jax.Array, bounded: bool) -> jax.Array:
    """Sum over each example, by cross-entropy if it is `bounded` to [0, 1], else by squares."""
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
    """Compute the cost of a sparse autoencoder with sigmoid hidden units.

        mean(|x_hat - x|^2) / 2 + weight_decay (|W1|^2 + |W2|^2) / 2 + beta sum KL(rho || rho_hat)

    `x_hat` is the reconstruction, and `rho_hat` is each unit's mean activation over all of `x`.
    `rho`, `beta` and `weight_decay` may be traced.

    Args:
        params: The parameters, as `init_autoencoder` returns them.
        x: The examples, of shape (n, inputs).
        rho: The target mean activation.
        beta: The weight of the KL penalty.
        weight_decay: The weight of the squared kernels, W1 and W2.
        decoder: The decoder's activation, `linear` or `sigmoid`.

    Returns:
        The cost, a scalar.

    References:
        Ng, "Sparse autoencoder", CS294A lecture notes (2011).

    Examples:
        >>> params = jax.tree.map(jnp.zeros_like, init_autoencoder(jax.random.key(0), 4, 3))
        >>> float(sparse_cost(params, jnp.ones((5, 4)), rho=0.5, beta=3.0, weight_decay=0.1))
        2.0
    """
    return total(sparse_terms(params, x, rho, beta, weight_decay, decoder))


sparse_cost_and_grad = jax.jit(jax.value_and_grad(sparse_cost), static_argnames="decoder")
"""Compute `sparse_cost` and its gradient. It takes the same arguments.

It returns the cost, and the gradient with respect to `params`, which has their structure.
"""


def sparsity(params: Params, x: jax.Array, codes: jax.Array, rho: ArrayLike) -> jax.Array:
    """Return `kl_sparsity` of the sigmoid `codes` of `x`, with a gradient that never vanishes.

    Far from zero, a sigmoid's slope rounds to 0 and hides the penalty's gradient. The exact
    penalty is linear in the pre-activation there, so it is continued along that line.
    """
    preactivation = x.mean(axis=0) @ params["encoder"]["kernel"] + params["encoder"]["bias"]
    low, high = _margins(mean := codes.mean(axis=0))
    dead = _ramp_near_zero(mean, low) * jax.nn.relu(math.log(low) - preactivation)
    saturated = _ramp_near_zero(1 - mean, high) * jax.nn.relu(math.log(high) + preactivation)
    return kl_sparsity(codes, rho) + jnp.sum(rho * dead + (1 - rho) * saturated)


@jax.jit
def kl_sparsity(activations: jax.Array, rho: ArrayLike) -> jax.Array:
    """Penalise units whose mean activation differs from a target.

    The penalty is the sum over units of `KL(rho || rho_hat)`, the divergence between two Bernoulli
    distributions, where `rho_hat` is the unit's mean over the rows. Its value and gradient stay
    finite for units that are always 0 or always 1.

    Args:
        activations: Values from 0 to 1, of shape (n, units).
        rho: The target mean activation. It may be traced.

    Returns:
        The penalty, a scalar that is 0 when every unit meets the target.

    References:
        Ng, "Sparse autoencoder", CS294A lecture notes (2011).

    Examples:
        >>> round(float(kl_sparsity(jnp.full((4, 2), 0.5), 0.1)), 4)
        0.7361
    """
    chex.assert_rank(activations, 2)
    mean = activations.mean(axis=0)
    low, high = _margins(mean)
    on = xlogy(rho, rho) - rho * _log_with_linear_tail(mean, low)
    off = xlogy(1 - rho, 1 - rho) - (1 - rho) * _log_with_linear_tail(1 - mean, high)
    return jnp.sum(on + off)


def _margins(mean: jax.Array) -> tuple[float, float]:
    """Return how close to 0, and to 1, a mean activation can be before rounding spoils its log."""
    return 1e-12, max(1e-12, 8 * float(jnp.finfo(mean.dtype).eps))


def _log_with_linear_tail(x: jax.Array, margin: float) -> jax.Array:
    """log(x), continued along its tangent near zero, where clipping would erase the gradient."""
    small = x < margin
    return jnp.log(jnp.where(small, margin, x)) + jnp.where(small, x / margin - 1, 0)


def _ramp_near_zero(x: jax.Array, margin: float) -> jax.Array:
    """Rise from 0 at the margin to 1 at half of it. `clip` would compile more kernels."""
    return jnp.where(x < margin / 2, 1, jnp.where(x < margin, 2 - 2 / margin * x, 0))
