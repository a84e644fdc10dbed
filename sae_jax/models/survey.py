"""How a learnt code behaves on rows, unit by unit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params
from sae_jax.models.learner import Learner
from sae_jax.ops.blocks import block_rows

EXAMPLES = 6


class Survey(NamedTuple):
    fvu: jax.Array
    """The squared error over the variance about each column's mean, both pooled over all rows."""
    density: jax.Array
    """For each unit, the share of rows whose code is not zero."""
    peaks: jax.Array
    """(hidden, EXAMPLES): each unit's largest codes, in falling order."""
    peak_rows: jax.Array


def survey(learner: Learner, params: Params, x: jax.Array, scale: jax.Array) -> Survey:
    """`scale` takes the columns of `x` back to the data's own units."""
    size = min(len(x), max(256, block_rows(learner.hidden)))
    weight = (scale / scale.max()) ** 2

    def add(found: Survey, start: jax.Array) -> tuple[Survey, None]:
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        rows, real = x[numbers.clip(max=len(x) - 1)], (numbers < len(x))[:, None]
        codes = learner.encode(params, rows)
        error = jnp.sum(real * weight * (learner.decode(params, codes) - rows) ** 2)
        codes = jnp.where(real, codes, 0)
        peaks, places = jax.lax.top_k(jnp.hstack([found.peaks, codes.T]), EXAMPLES)
        earlier = jnp.take_along_axis(found.peak_rows, places.clip(max=EXAMPLES - 1), axis=1)
        peak_rows = jnp.where(places < EXAMPLES, earlier, start + places - EXAMPLES)
        counts = found.density + jnp.sum(codes != 0, axis=0)
        return Survey(found.fvu + error, counts, peaks, peak_rows), None

    blank = jnp.zeros((learner.hidden, EXAMPLES))
    nothing = Survey(jnp.zeros(()), blank[:, 0], blank, blank.astype(jnp.int32))
    sums, _ = jax.lax.scan(add, nothing, jnp.arange(0, len(x), size, dtype=jnp.int32))
    variance = len(x) * jnp.sum(weight * x.var(axis=0))
    return sums._replace(fvu=sums.fvu / variance, density=sums.density / len(x))
