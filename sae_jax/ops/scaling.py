"""Scale columns in any units to about zero mean and unit spread, and back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK_VALUES = 2**17
_SAMPLED_VALUES, _FEWEST_SAMPLED_ROWS = 2**24, 512
_QUARTILE = 0.6745
"""The upper quartile of a standard normal distribution."""
_HEAVY_TAIL_RATIO = 3
"""A deviation this many times what the quartiles imply comes from a few far rows."""
_KNEE = 4
"""Values are compressed beyond this many robust deviations from the median."""
_PIVOT_ROWS, _PIVOT_COLUMNS = 128, 2048
_OUTLIER_SHARE = 0.005
_ROUNDING_STEPS = 16


class Scaling(NamedTuple):
    """z = (x - offset) / scale, compressed beyond `knee` and then clipped to `low` and `high`.

    Beyond the knee, |z| becomes knee + u log(1 + (|z| - knee) / u), with u = knee / 4. Each field
    is a scalar or has a value for each column, in float64 so that a large offset loses no
    precision.
    """

    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray = np.array(-np.inf)
    high: np.ndarray = np.array(np.inf)
    knee: np.ndarray = np.array(np.inf)

    @property
    def is_compressed(self) -> bool:
        """Whether any column is compressed, so that the scaling is not affine."""
        return bool(np.isfinite(self.knee).any())

    @classmethod
    def beside(cls, parts: Sequence[Scaling]) -> Scaling:
        """Join the scalings of adjacent views. Each needs an offset for every column."""
        return cls(*np.hstack([np.broadcast_arrays(*part) for part in parts]))

    def times(self, factors: np.ndarray) -> Scaling:
        """Return the scaling that gives z times `factors`."""
        return Scaling(self.offset, self.scale / factors, *(part * factors for part in self[2:]))

    def unbounded(self) -> Scaling:
        """Return the same scaling with no clipping, except that constant columns stay at 0."""
        edge = np.where(self.high > self.low, np.inf, 0)
        return self._replace(low=-edge, high=edge)

    def rows(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Scale examples into a matrix of JAX's floating type. `out` may be `x` itself."""
        flat = x.reshape(len(x), int(np.prod(x.shape[1:])))
        out = np.empty(flat.shape, jnp.result_type(float)) if out is None else out
        working = np.result_type(flat.dtype, out.dtype)
        offset, scale, low, high = (np.asarray(part, working) for part in self[:4])
        knees = np.broadcast_to(self.knee, flat.shape[1:])
        compressed = np.flatnonzero(np.isfinite(knees))
        for block, target in zip(_blocks(flat), _blocks(out), strict=True):
            z = block - offset
            z /= scale
            z[:, compressed] = _compress(z[:, compressed], knees[compressed])
            np.minimum(np.maximum(z, low, out=z), high, out=target)
        return out

    def traced(self, x: jax.Array) -> jax.Array:
        """Scale inside a JAX program. The last axis of `x` holds the columns."""
        z = (jnp.asarray(x, float) - self.offset) / self.scale
        knee = jnp.where(jnp.isfinite(self.knee), self.knee, 1)
        z = jnp.where(jnp.isfinite(self.knee), _compress(z, knee), z)
        return jnp.clip(z, self.low, self.high)

    def restore(self, z: np.ndarray) -> np.ndarray:
        """Map scaled rows back to the data's own units."""
        z = np.clip(z, self.low, self.high)
        if self.is_compressed:
            unit = np.where(np.isfinite(self.knee), self.knee / _KNEE, 1)
            excess = np.maximum(np.abs(z) - self.knee, 0)
            z = z + np.sign(z) * (unit * np.expm1(excess / unit) - excess)
        return z * self.scale + self.offset


def _compress(z: np.ndarray | jax.Array, knee: np.ndarray | jax.Array) -> np.ndarray:
    xp, unit = z.__array_namespace__(), knee / _KNEE  # type: ignore[union-attr]
    excess = xp.maximum(xp.abs(z) - knee, 0)
    return xp.clip(z, -knee, knee) + xp.sign(z) * unit * xp.log1p(excess / unit)


def _blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _BLOCK_VALUES // x.shape[1])
    return (x[start : start + rows] for start in range(0, len(x), rows))


def pixel_scaling(low: float, high: float) -> Scaling:
    """Map pixels from this range to [0, 1], and clip outliers such as hot pixels to [-1, 2]."""
    return Scaling(
        np.array(float(low)), np.array(float(high - low) or 1.0), np.array(-1.0), np.array(2.0)
    )


def shared_scaling(x: np.ndarray) -> Scaling:
    """Centre each column, and give all one scale, so that directions and distances are kept."""
    offset = x.mean(axis=0, dtype=np.float64)
    squares = sum(np.sum((block - offset) ** 2) for block in _blocks(x))
    return Scaling(offset, np.array(np.sqrt(squares / x.size) or 1.0))


def fit_scaling(x: np.ndarray, *, bend: bool = True) -> Scaling:
    """Standardise the columns of a matrix, in a way that a few extreme values cannot dominate.

    An ordinary column is scaled by its mean and deviation. With `bend`, a column with outliers or a
    heavy tail is centred on its median, and its far values are compressed. A column that is
    constant up to rounding becomes 0. New values are clipped to one training range beyond each end
    of that range.
    """
    least, most = x.min(axis=0).astype(np.float64), x.max(axis=0).astype(np.float64)
    first, sums, squares = x[0], np.zeros(x.shape[1]), np.zeros(x.shape[1])
    span = most - least
    epsilon = np.finfo(np.result_type(x.dtype, np.float32)).eps
    varies = span > _ROUNDING_STEPS * epsilon * np.maximum(np.abs(least), np.abs(most))
    # Measured from the first row and in units of the range, sums neither cancel nor overflow.
    unit = np.where(varies, span, 1).astype(np.result_type(x.dtype, np.float32))
    for block in _blocks(x):
        shifted = np.subtract(block, first, dtype=unit.dtype)
        shifted /= unit
        sums += shifted.sum(axis=0)
        squares += np.einsum("ij,ij->j", shifted, shifted)
    offset = first + unit * sums / len(x)
    deviation = unit * np.sqrt(np.maximum(squares / len(x) - (sums / len(x)) ** 2, 0))
    # The range bounds the deviation from below, or a rarely used column would swamp the rest.
    scale = np.where(varies, np.maximum(deviation, span / 10), 1)
    low, high = (varies * (edge - offset) / scale for edge in (least - span, most + span))
    scaling = Scaling(offset, scale, low, high, np.full(x.shape[1], np.inf))
    if bend:
        sample = x[:: -(-len(x) // max(_FEWEST_SAMPLED_ROWS, _SAMPLED_VALUES // x.shape[1]))]
        spans = (slice(j, j + _PIVOT_COLUMNS) for j in range(0, x.shape[1], _PIVOT_COLUMNS))
        is_light = np.concatenate(
            [_is_surely_light_tailed(sample[:, s], deviation[s]) for s in spans]
        )
        suspects = np.flatnonzero(varies & ~is_light)
        for part in np.array_split(suspects, 1 + len(suspects) * len(sample) // _BLOCK_VALUES):
            chosen = Scaling(*(field[part] for field in scaling))
            _rescale_heavy_columns(np.sort(sample.T[part]), deviation[part], chosen)
            for field, values in zip(scaling, chosen, strict=True):
                field[part] = values
    return scaling


def _is_surely_light_tailed(x: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Find the columns whose quartiles are provably far apart, so that they need no sort."""
    pivots = np.sort(x[:: -(-len(x) // _PIVOT_ROWS)].T.copy()).T
    low, high = pivots[[len(pivots) // 3, -1 - len(pivots) // 3]]
    below = sum(np.add.reduce(block <= low, dtype=np.int32) for block in _blocks(x))
    above = sum(np.add.reduce(block >= high, dtype=np.int32) for block in _blocks(x))
    is_wide = _HEAVY_TAIL_RATIO * (high.astype(float) - low) / (2 * _QUARTILE) >= deviation
    return is_wide & (np.minimum(below, above) > len(x) // 4)


def _rescale_heavy_columns(ordered: np.ndarray, deviation: np.ndarray, scaling: Scaling) -> None:
    """Change `scaling` in place for heavy-tailed columns. Each row of `ordered` is one, sorted."""
    count = ordered.shape[1]
    quartiles = [count // 4, count // 2, count - 1 - count // 4]
    lower, median, upper = ordered[:, quartiles].T.astype(float)
    halves = np.stack([median - lower, upper - median]) / _QUARTILE
    for column in np.flatnonzero(deviation > _HEAVY_TAIL_RATIO * halves.mean(axis=0)):
        values, sides = ordered[column] - median[column], halves[:, column]
        if sides.any():
            # Under a one-sided tail, the other side shows the scale of most rows.
            width = sides[sides > 0].min()
        else:  # Most rows share one value, so the others set the scale.
            width = np.median(np.abs(values[values != 0])) if values.any() else np.inf
        if deviation[column] <= _HEAVY_TAIL_RATIO * width:
            continue
        compressed, outliers = (
            _compress(values / width, np.array(_KNEE)),
            int(np.ceil(_OUTLIER_SHARE * count)),
        )
        low, high = min(compressed[outliers], 0) - 1, max(compressed[-1 - outliers], 0) + 1
        spread = max(compressed.clip(low, high).std(), (high - low) / 10)
        fields = median[column], width * spread, low / spread, high / spread, _KNEE / spread
        for field, value in zip(scaling, fields, strict=True):
            field[column] = value
