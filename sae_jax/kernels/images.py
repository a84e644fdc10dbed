"""Operations on batches of images or activation maps, in the forms that XLA runs quickly."""

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.kernels.compiler import exact_dot, on_cpu


def cell_sums(maps: jax.Array, down: int, across: int) -> jax.Array:
    """Sum (n, height, width, units) over cells of `down` by `across` positions."""
    images, height, width, units = maps.shape
    padded = jnp.pad(maps, ((0, 0), (0, -height % down), (0, -width % across), (0, 0)))
    cells = padded.reshape(images, -1, down, -(-width // across), across, units)
    # Added slices fuse with the encoder, where a reduction would store every activation.
    return jnp.asarray(sum(cells[:, :, i, :, j] for i in range(down) for j in range(across)))


def batched_product(weights: np.ndarray, x: jax.Array) -> jax.Array:
    """Compute `weights @ x` for a batch of matrices `x`."""
    # A CPU gets a copy of the weights for each matrix, or XLA would transpose all of x.
    each = jnp.broadcast_to(weights, (*x.shape[:-2], *weights.shape))
    return exact_dot(jax.lax.optimization_barrier(each) if on_cpu() else weights, x)


def bilinear_samples(images: jax.Array, sources: jax.Array) -> jax.Array:
    """Interpolate each image at its own (2, height, width) coordinates."""
    count, _, width, channels = images.shape
    corner = jnp.floor(sources)
    index = (corner[:, 0] * (width + 1) + corner[:, 1]).astype(jnp.uint32)
    flat = jnp.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0))).reshape(count, -1, channels)

    def corners(pair: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        steps = 0, 1, width + 1, width + 2
        return [pair[0].at[pair[1] + step].get(mode="promise_in_bounds") for step in steps]

    # Without the loop, a CPU fuses the gather with the work on its indices, and repeats that.
    a, b, c, d = jax.lax.map(corners, (flat, index), batch_size=None if on_cpu() else count)
    down, right = jnp.moveaxis(sources - corner, 1, 0)[..., None]
    top, bottom = a + right * (b - a), c + right * (d - c)
    return top + down * (bottom - top)
