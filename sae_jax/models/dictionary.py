"""Operations on dictionaries that several learners share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.kernels.blocks import block_rows, sum_blocks
from sae_jax.kernels.sparse_products import best_units, segment_sum
from sae_jax.models.autoencoder import Params, decoder_of

Elementwise = Callable[[jax.Array], jax.Array]


def unit_columns(kernel: jax.Array) -> jax.Array:
    return kernel * jax.lax.rsqrt(jnp.sum(kernel**2, axis=0) + 1e-12)


def with_scaled_codes(params: Params, gains: ArrayLike) -> Params:
    """Multiply each unit's ReLU code by its gain, and keep the reconstruction the same."""
    encoder, decoder = params["encoder"], decoder_of(params)
    sized = {
        n: encoder[n] * gains for n in ("kernel", "bias", "threshold", "shift") if n in encoder
    }
    directions = (decoder["kernel"].T / gains).T
    return params | {"encoder": encoder | sized, "decoder": decoder | {"kernel": directions}}


def filters_only(kernel: jax.Array, bias: ArrayLike = 0.0) -> Params:
    """Make parameters that have an encoder and no decoder."""
    return {"encoder": {"kernel": kernel, "bias": jnp.zeros_like(kernel[0]) + bias}}


def noisy_rows(key: jax.Array, x: jax.Array, count: int) -> jax.Array:
    """Return the first rows as columns, with a little noise so that no two are equal."""
    chosen = x[jnp.arange(count) % len(x)].T
    return chosen + 0.01 * chosen.std() * jax.random.normal(key, chosen.shape, chosen.dtype)


def one_hot_max(scores: jax.Array) -> jax.Array:
    """Return 1 at each row's largest value, and 0 elsewhere."""
    return (scores == scores.max(axis=-1, keepdims=True)).astype(scores.dtype)


def assignment_sums(
    score: Elementwise, code: Elementwise, params: Params, x: jax.Array
) -> tuple[jax.Array, ...]:
    """Assign each row to one unit. Return x' h, each unit's sum of h^2, and the mean cost.

    A row goes to the unit whose pre-activation z has the highest `score(z)`, and h is `code(z)`.
    """

    def block_sums(block: jax.Array, is_new: jax.Array) -> tuple[jax.Array, ...]:
        units, preactivations = best_units(score, block, kernel, params["encoder"]["bias"])
        codes = code(preactivations)
        terms = jnp.column_stack([block, codes]) * (codes * is_new)[:, None]
        sums = segment_sum(terms, units, kernel.shape[1])
        return sums[:, :-1].T, sums[:, -1]

    kernel = params["encoder"]["kernel"]
    products, squares = sum_blocks(block_sums, x, block_rows(kernel.shape[1]))
    # With one unit for each row, the squared error follows from these sums.
    gain = 2 * jnp.sum(products * kernel) - jnp.sum(squares * kernel**2)
    return products, squares, 0.5 * (jnp.sum(x**2) - gain) / len(x)
