"""Dense products, in forms that suit XLA on the CPU."""

import functools
import operator

import jax
import jax.numpy as jnp

from sae_jax.ops.compiler import on_cpu

_SMALL_BATCH = 12
"""Past this many terms, the fused sum of outer products is slower than a matrix product."""
_TALL_BATCH = 4096
"""Past this many rows, copying the transpose costs more than it gains."""
_MOST_PIECES = 16


@jax.custom_vjp
def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _backward(
    saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    if len(x) <= _SMALL_BATCH:
        # A sum of outer products fuses into the update, so the gradient is never stored.
        x, cotangent = jax.lax.optimization_barrier((x, cotangent))
        outer = (x[row][:, None] * cotangent[row] for row in range(len(x)))
        gradient = functools.reduce(operator.add, outer)
    else:
        # XLA's fastest kernel does not take a transposed left side.
        gradient = jax.lax.optimization_barrier(x.T) @ cotangent
    return cotangent @ kernel.T, gradient


_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _backward)


def product(x: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
    """`x @ kernel`, in a form that can stand as the `dot_general` of Linen's `Dense`."""
    return _product(x, kernel) if on_cpu() and x.ndim == 2 and len(x) <= _TALL_BATCH else x @ kernel


def rounded(x: jax.Array) -> jax.Array:
    """An operand of a training step's products: bfloat16 on an accelerator, unless JAX has been
    asked for a precision. Sums, weights and moments keep all their bits."""
    is_exact = on_cpu() or x.dtype != jnp.float32 or jax.default_matmul_precision.value
    return x if is_exact else x.astype(jnp.bfloat16)


def rounded_product(a: jax.Array, b: jax.Array) -> jax.Array:
    kind = jnp.result_type(a, b, jnp.float32)
    return jnp.matmul(rounded(a), rounded(b), preferred_element_type=kind)


def row_dots(a: jax.Array, b: jax.Array) -> jax.Array:
    """`sum(a * b, axis=-1)`, without storing `a`, `b` or their product. It is not for autodiff."""
    if not on_cpu():
        return jnp.sum(a * b, axis=-1)
    width = a.shape[-1]
    pieces = max(n for n in range(1, _MOST_PIECES + 1) if not width % n)
    terms = a.reshape(*a.shape[:-1], pieces, -1) * b.reshape(*b.shape[:-1], pieces, -1)
    # XLA hands a plain or a long sum to a library, which cannot fuse with what makes the terms.
    # This sum is short, and its rule, though equal to +, is not one that the library knows.
    sums = jax.lax.reduce(
        terms, terms.dtype.type(0), lambda s, t: jnp.where(s == s, s + t, s), [terms.ndim - 2]
    )
    return jax.lax.optimization_barrier(sums).sum(axis=-1)


# These two gradients are written in terms of the results. The inputs can then be updated in place.


@jax.custom_vjp
def unit_rows(rows: jax.Array) -> jax.Array:
    return _unit_rows_forward(rows)[0]


def _unit_rows_forward(rows: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    factors = jax.lax.rsqrt(row_dots(rows, rows) + 1e-12)[:, None]
    return (units := rows * factors), (units, factors)


def _unit_rows_backward(saved: tuple[jax.Array, jax.Array], slopes: jax.Array) -> tuple[jax.Array]:
    units, factors = saved
    return (factors * (slopes - units * row_dots(units, slopes)[:, None]),)


unit_rows.defvjp(_unit_rows_forward, _unit_rows_backward)


@jax.custom_vjp
def amplified(rows: jax.Array, log_gain: jax.Array) -> jax.Array:
    return rows * jnp.exp(log_gain)


amplified.defvjp(
    lambda rows, log_gain: ((result := amplified(rows, log_gain)), (result, log_gain)),
    lambda saved, slopes: (amplified(slopes, saved[1]), row_dots(slopes, saved[0]).sum()),
)
