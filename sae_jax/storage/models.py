"""Read a saved model: `model.json` and `weights.npz` in one folder."""

import os
from pathlib import Path

from sae_jax.buckets.addresses import locate
from sae_jax.buckets.copies import local_copy
from sae_jax.storage import migrations, trees
from sae_jax.storage.records import ModelRecord

MODEL, WEIGHTS = "model.json", "weights.npz"
_BEST = "models/best"


def local_model(place: str | os.PathLike[str]) -> Path:
    """A model's or a run's folder. From a bucket, only what `read_model` needs is copied."""
    if isinstance(found := locate(place), Path):
        return found
    return local_copy(found, [f"{_BEST}/{MODEL}", f"{_BEST}/{WEIGHTS}"], top_files=True)


def read_model(folder: Path) -> tuple[ModelRecord, trees.Tree] | None:
    """The record and weights in a model's folder, or of the selected model in a run's folder."""
    for candidate in (folder, folder / _BEST):
        if (candidate / MODEL).is_file():
            version, record = migrations.read_versioned(candidate / MODEL)
            stored = record, trees.read_tree(candidate / WEIGHTS)
            return migrations.model_of_format_1(*stored) if version == 1 else stored
    return None
