"""Dense products, in the forms that XLA runs quickly."""

import functools
import operator

import jax
import jax.numpy as jnp

from sae_jax.kernels.compiler import on_cpu

_SMALL_BATCH = 12
"""Past this many terms, the fused sum of outer products is slower than a matrix product."""
_TALL_BATCH = 4096
"""Past this many rows, copying the transpose costs more than it gains."""
_MOST_PIECES = 16


def transposed(x: jax.Array) -> jax.Array:
    """Return `x.T` as a copy, since XLA's fastest product takes no transposed left side."""
    return jax.lax.optimization_barrier(x.T)


@jax.custom_vjp
def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _product_backward(
    saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    if len(x) <= _SMALL_BATCH:
        # A sum of outer products fuses into the update, so the gradient is never stored.
        x, cotangent = jax.lax.optimization_barrier((x, cotangent))
        outer = (x[row][:, None] * cotangent[row] for row in range(len(x)))
        gradient = functools.reduce(operator.add, outer)
    else:
        gradient = transposed(x) @ cotangent
    return cotangent @ kernel.T, gradient


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _product_backward)


def product(x: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    """Compute `x @ kernel`. The ignored arguments let it serve as a Linen `dot_general`."""
    return _product(x, kernel) if on_cpu() and x.ndim == 2 and len(x) <= _TALL_BATCH else x @ kernel


def rounded(x: jax.Array) -> jax.Array:
    """Round an operand of a training step's product to bfloat16, on an accelerator only.

    Setting JAX's matmul precision turns this off. Sums, weights and moments are never rounded.
    """
    is_exact = on_cpu() or x.dtype != jnp.float32 or jax.default_matmul_precision.value
    return x if is_exact else x.astype(jnp.bfloat16)


def rounded_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiply `rounded` operands, and accumulate at full precision."""
    kind = jnp.result_type(a, b, jnp.float32)
    return jnp.matmul(rounded(a), rounded(b), preferred_element_type=kind)


def row_dots(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute `sum(a * b, axis=-1)` without storing the terms. Do not differentiate it."""
    if not on_cpu():
        return jnp.sum(a * b, axis=-1)
    width = a.shape[-1]
    pieces = max(n for n in range(1, _MOST_PIECES + 1) if not width % n)
    terms = a.reshape(*a.shape[:-1], pieces, -1) * b.reshape(*b.shape[:-1], pieces, -1)
    # XLA hands a plain or a long sum to a library, which needs its input stored first. This sum
    # is short, and its addition is written so that XLA does not recognise it.
    sums = jax.lax.reduce(
        terms, terms.dtype.type(0), lambda s, t: jnp.where(s == s, s + t, s), [terms.ndim - 2]
    )
    return jax.lax.optimization_barrier(sums).sum(axis=-1)


# The next two gradients read the results, not the inputs, so XLA can update the inputs in place.


@jax.custom_vjp
def unit_rows(rows: jax.Array) -> jax.Array:
    """Scale each row to unit length."""
    return _unit_rows_forward(rows)[0]


def _unit_rows_forward(rows: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    factors = jax.lax.rsqrt(row_dots(rows, rows) + 1e-12)[:, None]
    return (result := rows * factors), (result, factors)


def _unit_rows_backward(
    saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array]:
    result, factors = saved
    return (factors * (cotangent - result * row_dots(result, cotangent)[:, None]),)


unit_rows.defvjp(_unit_rows_forward, _unit_rows_backward)


@jax.custom_vjp
def amplified(rows: jax.Array, log_gain: jax.Array) -> jax.Array:
    return rows * jnp.exp(log_gain)


amplified.defvjp(
    lambda rows, log_gain: ((result := amplified(rows, log_gain)), (result, log_gain)),
    lambda saved, cotangent: (amplified(cotangent, saved[1]), row_dots(cotangent, saved[0]).sum()),
)
