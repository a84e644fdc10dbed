"""Keys and shuffles that depend on the seed and the step alone."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from sae_jax.kernels.compiler import is_off

_GOLDEN = np.uint32(0x9E3779B9)
_SHUFFLE_ROUNDS = 32


def _mix(bits: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every input bit reaches every output bit."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _hash(words: jax.Array, counter: jax.Array) -> jax.Array:
    return _mix(_mix(counter.astype(jnp.uint32) * _GOLDEN + words[0]) ^ words[1])


def _counters(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _fold_in(words: jax.Array, counter: jax.typing.ArrayLike) -> jax.Array:
    # Both words of the child hash both of the parent's, with salts that `_bits` does not use.
    salts = np.array([0x243F6A88, 0x13198A2E], np.uint32)
    return _hash(jnp.stack([words[0] ^ salts, words[1] + salts]), jnp.asarray(counter)[..., None])


def _bits(words: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    bits = _hash(words, _counters(shape))
    if width == 64:
        return (bits.astype(jnp.uint64) << 32) | _hash(~words, _counters(shape))
    return bits.astype(f"uint{width}")


# Threefry runs as a loop on the CPU, where drawing noise then costs more than a small training
# step. This generator fuses into whatever consumes it. It is for noise, never for secrets.
_GENERATOR = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold_in(jnp.zeros(2, jnp.uint32), seed),
    split=lambda words, shape: _fold_in(words, ~_counters(tuple(shape))),
    fold_in=_fold_in,
    random_bits=lambda words, width, shape: _bits(words, width, tuple(shape)),
    name="sae_jax_hash",
    tag="hash",
)


def keys(seed: jax.typing.ArrayLike, purpose: int = 0) -> tuple[jax.Array, jax.Array]:
    """Return a key for initial weights and one for training. Each `purpose` gets its own pair."""
    root = jax.random.key(jnp.asarray(seed), impl=_GENERATOR)
    return jax.random.fold_in(root, 2 * purpose), jax.random.fold_in(root, 2 * purpose + 1)


def host_generator(seed: int, purpose: str = "") -> np.random.Generator:
    """Return a NumPy generator, for random choices outside any compiled program."""
    return np.random.default_rng([seed, *purpose.encode()])


def shuffled(
    key: jax.Array, epoch: jax.Array, position: jax.Array, size: int | jax.Array
) -> jax.Array:
    """The element at each `position` of that `epoch`'s random permutation of `range(size)`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012). It needs no sort and no
    table, so any step of any epoch can be computed directly.
    """
    size = size if isinstance(size, int) else size.astype(jnp.uint32)
    epoch_bits = _hash(jax.random.bits(key, (2,), jnp.uint32), epoch)

    def swap(turn: jax.Array, index: jax.Array) -> jax.Array:
        turn_bits = _mix(epoch_bits + turn.astype(jnp.uint32) * _GOLDEN)
        pivot = turn_bits % size
        partner = jnp.where(pivot >= index, pivot, pivot + size) - index
        return jnp.where(_mix(jnp.maximum(index, partner) ^ turn_bits) & 1, partner, index)

    index = jax.lax.fori_loop(0, _SHUFFLE_ROUNDS, swap, position.astype(jnp.uint32))
    return index.astype(jnp.int32)


def mask_out(key: jax.Array, x: jax.Array, rate: jax.typing.ArrayLike) -> jax.Array:
    """Set each value to zero with probability `rate`, which may be traced."""
    if is_off(rate):
        return x
    return jnp.where(jax.random.uniform(key, x.shape, jnp.float32) >= rate, x, 0)
