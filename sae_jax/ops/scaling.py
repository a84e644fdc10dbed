"""The one scaler: columns in any units to about zero mean and unit spread, and back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BLOCK_VALUES = 2**17
_SAMPLED_VALUES, _FEWEST_SAMPLED_ROWS = 2**24, 512
_QUARTILE = 0.6745
"""Of a standard normal distribution."""
_HEAVY = 3
"""A deviation this many times what the quartiles imply comes from a few far rows."""
_KNEE = 4
_PIVOT_ROWS, _PIVOT_COLUMNS = 128, 2048
_STRAY_SHARE = 0.005
_ROUNDING_STEPS = 16


class Scaling(NamedTuple):
    """z = (x - offset) / scale, compressed past `knee` and then held between `low` and `high`.

    Past the knee, |z| becomes knee + unit * log(1 + (|z| - knee) / unit). Each field is one number,
    or one a column. They are float64, so that a large offset costs no precision.
    """

    offset: np.ndarray
    scale: np.ndarray
    low: np.ndarray = np.array(-np.inf)
    high: np.ndarray = np.array(np.inf)
    knee: np.ndarray = np.array(np.inf)

    @property
    def bends(self) -> bool:
        return bool(np.isfinite(self.knee).any())

    @classmethod
    def beside(cls, parts: Sequence[Scaling]) -> Scaling:
        """Of views that lie side by side. Each has an offset for every column."""
        return cls(*np.hstack([np.broadcast_arrays(*part) for part in parts]))

    def times(self, factors: np.ndarray) -> Scaling:
        """The same, but with z multiplied by these."""
        return Scaling(self.offset, self.scale / factors, *(part * factors for part in self[2:]))

    def unbounded(self) -> Scaling:
        """The same, but nothing is held in, except in a column that never varied."""
        edge = np.where(self.high > self.low, np.inf, 0)
        return self._replace(low=-edge, high=edge)

    def rows(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Scaled examples as a matrix of JAX's floating type. `out` may be `x` itself."""
        flat = x.reshape(len(x), int(np.prod(x.shape[1:])))
        out = np.empty(flat.shape, jnp.result_type(float)) if out is None else out
        working = np.result_type(flat.dtype, out.dtype)
        offset, scale, low, high = (np.asarray(part, working) for part in self[:4])
        knees = np.broadcast_to(self.knee, flat.shape[1:])
        bent = np.flatnonzero(np.isfinite(knees))
        for block, target in zip(_blocks(flat), _blocks(out), strict=True):
            z = block - offset
            z /= scale
            z[:, bent] = _bend(z[:, bent], knees[bent])
            np.minimum(np.maximum(z, low, out=z), high, out=target)
        return out

    def traced(self, x: jax.Array) -> jax.Array:
        """The same as a JAX function, of any shape that ends with the columns."""
        z = (jnp.asarray(x, float) - self.offset) / self.scale
        knee = jnp.where(jnp.isfinite(self.knee), self.knee, 1)
        z = jnp.where(jnp.isfinite(self.knee), _bend(z, knee), z)
        return jnp.clip(z, self.low, self.high)

    def restore(self, z: np.ndarray) -> np.ndarray:
        """Scaled rows in the data's own units."""
        z = np.clip(z, self.low, self.high)
        if self.bends:
            unit = np.where(np.isfinite(self.knee), self.knee / _KNEE, 1)
            excess = np.maximum(np.abs(z) - self.knee, 0)
            z = z + np.sign(z) * (unit * np.expm1(excess / unit) - excess)
        return z * self.scale + self.offset


def _bend(z: np.ndarray | jax.Array, knee: np.ndarray | jax.Array) -> np.ndarray:
    xp, unit = z.__array_namespace__(), knee / _KNEE  # type: ignore[union-attr]
    excess = xp.maximum(xp.abs(z) - knee, 0)
    return xp.clip(z, -knee, knee) + xp.sign(z) * unit * xp.log1p(excess / unit)


def _blocks(x: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _BLOCK_VALUES // x.shape[1])
    return (x[start : start + rows] for start in range(0, len(x), rows))


def between(low: float, high: float) -> Scaling:
    """Pixels from this range to [0, 1]. One far outside it, such as a hot pixel, is held in."""
    return Scaling(
        np.array(float(low)), np.array(float(high - low) or 1.0), np.array(-1.0), np.array(2.0)
    )


def shared_scaling(x: np.ndarray) -> Scaling:
    """Centre each column, and give all one scale, so that directions and distances are kept."""
    offset = x.mean(axis=0, dtype=np.float64)
    squares = sum(np.sum((block - offset) ** 2) for block in _blocks(x))
    return Scaling(offset, np.array(np.sqrt(squares / x.size) or 1.0))


def fit_scaling(x: np.ndarray, *, bend: bool = True) -> Scaling:
    """Standardise the columns of a matrix, so that no few values decide what a model sees.

    An ordinary column gets its mean and deviation. With `bend`, one that has strays or a heavy
    tail is centred on its median, and its far values are compressed. One that is constant up to
    rounding stays at 0. A later value counts as at most a whole range outside the training range.
    """
    least, most = x.min(axis=0).astype(np.float64), x.max(axis=0).astype(np.float64)
    first, sums, squares = x[0], np.zeros(x.shape[1]), np.zeros(x.shape[1])
    span = most - least
    epsilon = np.finfo(np.result_type(x.dtype, np.float32)).eps
    varies = span > _ROUNDING_STEPS * epsilon * np.maximum(np.abs(least), np.abs(most))
    # About the first row and in units of the range, sums neither cancel nor overflow.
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
        is_light = np.concatenate([_is_surely_light(sample[:, s], deviation[s]) for s in spans])
        suspects = np.flatnonzero(varies & ~is_light)
        for part in np.array_split(suspects, 1 + len(suspects) * len(sample) // _BLOCK_VALUES):
            own = Scaling(*(field[part] for field in scaling))
            _bend_heavy(np.sort(sample.T[part]), deviation[part], own)
            for field, values in zip(scaling, own, strict=True):
                field[part] = values
    return scaling


def _is_surely_light(x: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Columns whose quartiles lie outside two values that are far apart, which spares a sort."""
    few = np.sort(x[:: -(-len(x) // _PIVOT_ROWS)].T.copy()).T
    low, high = few[[len(few) // 3, -1 - len(few) // 3]]
    below = sum(np.add.reduce(block <= low, dtype=np.int32) for block in _blocks(x))
    above = sum(np.add.reduce(block >= high, dtype=np.int32) for block in _blocks(x))
    is_wide = _HEAVY * (high.astype(float) - low) / (2 * _QUARTILE) >= deviation
    return is_wide & (np.minimum(below, above) > len(x) // 4)


def _bend_heavy(ordered: np.ndarray, deviation: np.ndarray, scaling: Scaling) -> None:
    """Rewrite the scaling of the heavy columns. `ordered` has each column's sorted values a row."""
    count = ordered.shape[1]
    lower, median, upper = ordered[:, [count // 4, count // 2, count - 1 - count // 4]].T.astype(
        float
    )
    halves = np.stack([median - lower, upper - median]) / _QUARTILE
    for column in np.flatnonzero(deviation > _HEAVY * halves.mean(axis=0)):
        values, sides = ordered[column] - median[column], halves[:, column]
        if sides.any():
            # Under a one-sided tail, the other side shows the scale of most rows.
            width = sides[sides > 0].min()
        else:  # Most rows share one value, so the others set the scale.
            width = np.median(np.abs(values[values != 0])) if values.any() else np.inf
        if deviation[column] <= _HEAVY * width:
            continue
        bent, strays = _bend(values / width, np.array(_KNEE)), int(np.ceil(_STRAY_SHARE * count))
        low, high = min(bent[strays], 0) - 1, max(bent[-1 - strays], 0) + 1
        spread = max(bent.clip(low, high).std(), (high - low) / 10)
        fields = median[column], width * spread, low / spread, high / spread, _KNEE / spread
        for field, value in zip(scaling, fields, strict=True):
            field[column] = value
