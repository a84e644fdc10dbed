"""Pieces that the learners of patch filters share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.networks import Layer
from sae_jax.ops.blocks import block_rows, sum_blocks
from sae_jax.ops.compiler import on_cpu

Elementwise = Callable[[jax.Array], jax.Array]
_COLUMNS = 32


def unit_columns(kernel: jax.Array) -> jax.Array:
    return kernel * jax.lax.rsqrt(jnp.sum(kernel**2, axis=0) + 1e-12)


def with_unit_filters(params: Params) -> Params:
    return params | {
        "encoder": params["encoder"] | {"kernel": unit_columns(params["encoder"]["kernel"])}
    }


def with_scaled_codes(params: Params, gains: ArrayLike) -> Params:
    """Each unit's code times its gain, and the same reconstruction, for a code made of ReLUs."""
    encoder, decoder = params["encoder"], decoder_of(params)
    sized = {
        n: encoder[n] * gains for n in ("kernel", "bias", "threshold", "shift") if n in encoder
    }
    directions = (decoder["kernel"].T / gains).T
    return params | {"encoder": encoder | sized, "decoder": decoder | {"kernel": directions}}


def filters_only(kernel: jax.Array, bias: ArrayLike = 0.0) -> Params:
    return {"encoder": {"kernel": kernel, "bias": jnp.zeros_like(kernel[0]) + bias}}


def some_patches(key: jax.Array, patches: jax.Array, count: int) -> jax.Array:
    """(inputs, count). Patches come in random order; a little noise parts flat or repeated ones."""
    chosen = patches[jnp.arange(count) % len(patches)].T
    return chosen + 0.01 * chosen.std() * jax.random.normal(key, chosen.shape, chosen.dtype)


def winner(scores: jax.Array) -> jax.Array:
    """1 for the largest of each row, else 0."""
    return (scores == scores.max(axis=-1, keepdims=True)).astype(scores.dtype)


def best_units(score: Elementwise, encoder: Layer, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row, the unit whose pre-activation has the highest `score`, and that pre-activation.

    `argmax` is several times slower than `max` on a CPU. So the units form a table, in which `max`
    finds each column's leader, and `argmax` sees only the leaders and then one column.
    """
    hidden, rows = len(encoder["bias"]), jnp.arange(len(x))
    table = (np.arange(hidden + -hidden % _COLUMNS) % hidden).reshape(-1, _COLUMNS)
    products = (x @ encoder["kernel"][:, table.ravel()]).reshape(len(x), *table.shape)
    bias = encoder["bias"][table]
    column = score(products + bias).max(axis=1).argmax(axis=1)
    preactivations = (
        jnp.take_along_axis(products, column[:, None, None], axis=2)[..., 0] + bias.T[column]
    )
    line = score(preactivations).argmax(axis=1)
    return (line * _COLUMNS + column) % hidden, preactivations[rows, line]


def assignment_sums(
    score: Elementwise, code: Elementwise, params: Params, patches: jax.Array
) -> tuple[jax.Array, ...]:
    """Over all patches: patches^T codes, each unit's squared codes, and the mean cost.

    A patch goes to the unit with the highest `score` of its pre-activation, which gives its `code`.
    """

    def part(block: jax.Array, fresh: jax.Array) -> tuple[jax.Array, ...]:
        units, preactivations = best_units(score, params["encoder"], block)
        codes = code(preactivations)
        terms = jnp.column_stack([block, codes]) * (codes * fresh)[:, None]
        if on_cpu():
            sums = jax.ops.segment_sum(terms, units, kernel.shape[1])
        else:  # A repeatable scatter is serial on an accelerator.
            sums = jax.nn.one_hot(units, kernel.shape[1], dtype=terms.dtype).T @ terms
        return sums[:, :-1].T, sums[:, -1]

    kernel = params["encoder"]["kernel"]
    products, squares = sum_blocks(part, patches, block_rows(kernel.shape[1]))
    # With one unit per patch, the squared error follows from these sums.
    gain = 2 * jnp.sum(products * kernel) - jnp.sum(squares * kernel**2)
    return products, squares, 0.5 * (jnp.sum(patches**2) - gain) / len(patches)


def tied_unit_init(key: jax.Array, patches: jax.Array, hidden: int) -> Params:
    """A tied autoencoder on unit-length patches, with few units active so that none overshoots."""
    kernel = unit_columns(some_patches(key, patches, hidden))
    params = filters_only(kernel, -2 * jnp.std(patches[:1000] @ kernel))
    return params | {"decoder": {"bias": jnp.zeros_like(patches[0])}}
