"""Matrices held as bfloat16, in half the memory, and widened a block at a time.

The bits are typed as integers. NumPy can save those, and XLA's CPU backend never widens a whole
matrix of them ahead of a loop.
"""

import jax
import jax.numpy as jnp

PACKED = jnp.uint16


def pack(x: jax.Array) -> jax.Array:
    """float64 was asked for, so it stays."""
    if x.dtype == jnp.float64:
        return x
    return jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), PACKED)


def unpack(x: jax.Array) -> jax.Array:
    if x.dtype != PACKED:
        return x
    return jax.lax.bitcast_convert_type(x, jnp.bfloat16).astype(jnp.float32)
