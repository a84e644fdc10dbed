"""A saved model: `model.json` and `weights.npz` in one folder."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from sae_jax.buckets.addresses import locate
from sae_jax.buckets.copies import local_copy
from sae_jax.storage import files, migrations, trees
from sae_jax.storage.records import FORMAT_VERSION, ModelRecord
from sae_jax.storage.volumes import Volume, writing

CARD, _WEIGHTS, RESULT = "model.json", "weights.npz", "result.json"
_SELECTED = "models/best"
_ALWAYS = (CARD, _WEIGHTS, RESULT)
_OPTIONAL = ("history.npz", "predictions.npz", "exhibits.npz", "units.npz")


def write_model(folder: Path, card: ModelRecord, weights: object) -> None:
    """Fill `folder`, which the caller makes appear atomically."""
    folder.mkdir()
    (folder / CARD).write_text(files.to_json({"format_version": FORMAT_VERSION, **card}))
    trees.write_tree(folder / _WEIGHTS, weights)


def local_model(place: str | os.PathLike[str]) -> Path:
    """A model's or a run's folder. Of one in a bucket, only what `read_model` may need."""
    if isinstance(found := locate(place), Path):
        return found
    return local_copy(found, [f"{_SELECTED}/{name}" for name in (CARD, _WEIGHTS)], top_files=True)


def read_model(folder: Path) -> tuple[ModelRecord, trees.Tree] | None:
    """The card and weights of a model's folder, or of the selected model in a run's folder."""
    for candidate in (folder, folder / _SELECTED):
        if (candidate / CARD).is_file():
            version, card = migrations.read_versioned(candidate / CARD)
            weights = trees.read_tree(candidate / _WEIGHTS)
            return migrations.model_of_format_1(card, weights) if version == 1 else (card, weights)
    return None


def _names(folder: Path) -> list[str]:
    return [*_ALWAYS, *(name for name in _OPTIONAL if (folder / name).exists())]


def is_whole(volume: Volume, place: str) -> bool:
    """Whether a trial's folder has its files, undamaged."""
    names = _names(volume.root / place)
    return all(volume.is_whole(f"{place}/{name}", thorough=True) for name in names)


@contextlib.contextmanager
def saving(volume: Volume, place: str) -> Iterator[Path]:
    """A scratch path for a trial's folder, which becomes `place` or mends what is there."""
    is_mended = (path := volume.root / place).exists()
    with files.scratch_for(path) if is_mended else files.atomic(path) as scratch:
        yield scratch
        if is_mended:
            _replace(volume, scratch, place, _names(scratch))
    if not is_mended:
        # A bucket cannot show a folder at once, so the result, which marks it finished, is last.
        volume.publish(f"{place}/{name}" for name in _names(path) if name != RESULT)
        volume.publish([f"{place}/{RESULT}"])


def mirror(volume: Volume, source: str, target: str) -> None:
    """Make `target` a copy of a trial's files, and leave whatever else it holds."""
    volume.fetch(*(f"{at}/{name}" for at in (source, target) for name in _ALWAYS + _OPTIONAL))
    original, copy = volume.root / source, volume.root / target
    same, _, _ = filecmp.cmpfiles(original, copy, names := _names(original), shallow=False)
    filecmp.clear_cache()
    if len(same) < len(names) and is_whole(volume, source):
        _replace(volume, original, target, [name for name in names if name not in same])


def _replace(volume: Volume, source: Path, target: str, names: list[str]) -> None:
    """The card goes first and comes back last, so that two models are never read as one."""
    volume.remove(f"{target}/{CARD}")
    for name in [*(name for name in names if name != CARD), CARD]:
        with writing(volume, f"{target}/{name}") as scratch:
            shutil.copyfile(source / name, scratch)
