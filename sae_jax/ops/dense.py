"""The product of a dense layer, with a backward pass that suits XLA on the CPU."""

import functools
import operator

import jax

from sae_jax.ops.compiler import on_cpu

_SMALL_BATCH = 12
"""Past this many terms, the fused sum of outer products is slower than a matrix product."""
_TALL_BATCH = 4096
"""Past this many rows, copying the transpose costs more than it gains."""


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
