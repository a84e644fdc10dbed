"""What the two studies of paired views share: their data, and the size of a correlation batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import Dataset
from sae_jax.engine.tasks import Host, StageSettings, Task, host_stage
from sae_jax.errors import UsageError
from sae_jax.ops.warps import warp
from sae_jax.settings import Settings
from sae_jax.studies.scaling import Scaling, scaling_task, to_compact_rows, to_rows, width_of

_STAND_IN_ROWS = 1024
"""Training pairs that are scored where there is no validation split."""


@host_stage()
def pairs(s: StageSettings, host: Host, *scalings: Scaling) -> dict[str, Any]:
    """The only pairings that reach training: the first `count`, and the validation split's."""
    train = [to_rows(v[: s.count], f) for v, f in zip(host.data.train, scalings, strict=True)]
    held_out = [to_rows(v, f) for v, f in zip(host.data.validation, scalings, strict=True)]
    units = scalings[1]["scale"] / scalings[1]["scale"].max()
    return {
        "train": train,
        "validation": held_out if len(held_out[0]) > 1 else [v[:_STAND_IN_ROWS] for v in train],
        "units": units,
    }


@host_stage()
def unpaired(s: StageSettings, host: Host, scaling: Scaling) -> np.ndarray:
    """One view's examples, sorted by their bytes, so that nothing of their pairing is left."""
    view = host.data.train[s.view][: s.train_size]
    flat = np.ascontiguousarray(view).reshape(len(view), -1)
    return to_compact_rows(flat[np.argsort(flat.view(f"V{flat[0].nbytes}").ravel())], scaling)


def widths_of(data: Dataset) -> tuple[int, int]:
    return width_of(data.train.x), width_of(data.train.y)


def pairs_task(s: Settings, data: Dataset, count: int) -> Task:
    size = (count + len(data.validation.x)) * sum(widths_of(data))
    scalings = scaling_task(s, 0), scaling_task(s, 1)
    return pairs(s.pick(count=count), *scalings, flops=400 * size, memory=8 * size)


def unpaired_task(s: Settings, data: Dataset, view: int) -> Task:
    size = data.train[view][: s.train_size].size
    picked = s.pick("train_size", view=view)
    return unpaired(picked, scaling_task(s, view), flops=400 * size, memory=8 * size)


def check_correlation_batch(flag: str, batch: int, rows: int, width: int) -> None:
    """Two codes that fill a batch between them correlate perfectly, whatever the data."""
    if rows <= 2 * width:
        raise UsageError(
            f"{rows:,} pairs cannot estimate the correlation of codes {width} wide: that takes "
            f"more than {2 * width}. Use more pairs, or a narrower code."
        )
    if batch <= 2 * width:
        raise UsageError(
            f"--{flag}={batch} cannot estimate the correlation of codes {width} wide. Raise it "
            f"above {2 * width}, or narrow the code."
        )


def halves_shape(s: Any, data: Dataset) -> tuple[int, ...] | None:
    """The height and channels of the images that `warp` distorts; None if it is off."""
    if not s.warp:
        return None
    if not data.reading.get("halves"):
        raise UsageError("--warp needs views that are the two halves of images. Use --warp=0.")
    return data.train.x.shape[1], data.train.x.shape[3]


def warped_batch(s: StageSettings, key: jax.Array, views: Any, rows: jax.Array) -> list[jax.Array]:
    """These rows of both views; with `s.halves`, cut from one distorted image each."""
    batch = [view[rows] for view in views]
    if s.halves is None:
        return batch
    left, right = (half.reshape(len(rows), s.halves[0], -1, s.halves[1]) for half in batch)
    whole = warp(key, jnp.concatenate([left, right], axis=2), s.warp)
    return [half.reshape(len(rows), -1) for half in jnp.split(whole, [left.shape[2]], axis=2)]
