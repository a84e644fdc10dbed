"""Bring data in any units to the scale that the models expect, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import Dataset
from sae_jax.engine.tasks import Host, StageSettings, Task, host_stage
from sae_jax.errors import UsageError
from sae_jax.settings import Settings

Scaling = dict[str, np.ndarray]
"""An `offset` and a `scale`, in float64 so that a large offset costs no precision."""


def is_images(x: np.ndarray) -> bool:
    return x.ndim == 4


def width_of(x: np.ndarray) -> int:
    return int(np.prod(x.shape[1:]))


def training_rows(s: Settings, data: Dataset) -> int:
    """How many training examples these settings use."""
    if s.train_size is not None and s.train_size > len(data.train.x):
        raise UsageError(
            f"--train_size={s.train_size} is more than the {len(data.train.x):,} training examples."
        )
    return s.train_size or len(data.train.x)


def fit_scaling(x: np.ndarray) -> Scaling:
    """Images go to [0, 1] as a whole, and a table's columns to zero mean and about unit spread."""
    offset: Any
    scale: Any
    if x.dtype == np.uint8:
        offset, scale = np.float64(0), np.float64(255)
    elif is_images(x):
        offset, scale = np.float64(x.min()), np.float64(x.max()) - x.min()
    else:
        # The range bounds the deviation from below, or a rarely used column would swamp the rest.
        offset, span = x.mean(axis=0, dtype=np.float64), np.ptp(x, axis=0)
        scale = np.where(span > 0, np.maximum(x.std(axis=0, dtype=np.float64), span / 10), 0)
    return {"offset": np.asarray(offset), "scale": np.where(scale > 0, scale, 1.0)}


def to_rows(x: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Scaled examples as a matrix of JAX's floating type."""
    dtype, flat = jnp.result_type(float), x.reshape(len(x), width_of(x))
    if x.dtype == np.uint8 and not scaling["offset"]:
        return np.divide(flat, scaling["scale"], dtype=dtype)
    rows = np.empty(flat.shape, dtype)
    for start in range(0, len(x), 4096):
        part = slice(start, start + 4096)
        rows[part] = (flat[part] - scaling["offset"]) / scaling["scale"]
    return rows


def to_compact_rows(x: np.ndarray, scaling: Scaling) -> np.ndarray:
    """`to_rows`, except that bytes stay bytes until `floats` meets them, a batch at a time."""
    return x.reshape(len(x), width_of(x)) if x.dtype == np.uint8 else to_rows(x, scaling)


def floats(rows: jax.Array) -> jax.Array:
    return rows.astype(float) / 255 if rows.dtype == jnp.uint8 else rows


@host_stage()
def scale(s: StageSettings, host: Host) -> Any:
    return fit_scaling(host.data.train[s.view][: s.train_size])


def scaling_task(s: Settings, view: int = 0) -> Task:
    return scale(s.pick("train_size", view=view), flops=0, memory=0)
