"""A saved model: `model.json` and `weights.npz` in one folder."""

import filecmp
import shutil
from pathlib import Path

from sae_jax.errors import UsageError
from sae_jax.storage import files, migrations, trees
from sae_jax.storage.records import FORMAT_VERSION, Card

CARD = "model.json"
_ALWAYS = (CARD, "weights.npz", "result.json")
_OPTIONAL = ("history.npz", "predictions.npz", "exhibits.npz", "units.npz")


def write_model(folder: Path, card: Card, weights: object) -> None:
    """Fill `folder`, which the caller makes appear atomically."""
    folder.mkdir()
    (folder / CARD).write_text(files.to_json({"format_version": FORMAT_VERSION, **card}))
    trees.write_tree(folder / "weights.npz", weights)


def _candidates(folder: Path) -> list[Path]:
    return [place for place in (folder, folder / "models" / "best") if (place / CARD).is_file()]


def holds_model(folder: Path) -> bool:
    return bool(_candidates(folder))


def read_model(folder: Path) -> tuple[Card, trees.Tree]:
    """The card and weights of a model's folder, or of the selected model in a run's folder."""
    for candidate in _candidates(folder):
        version, card = migrations.read_versioned(candidate / CARD)
        weights = trees.read_tree(candidate / "weights.npz")
        return migrations.model_of_format_1(card, weights) if version == 1 else (card, weights)
    raise UsageError(f"{folder} holds no model. Name a folder such as RUN/models/best.")


def _names(folder: Path) -> list[str]:
    return [*_ALWAYS, *(name for name in _OPTIONAL if (folder / name).exists())]


def is_whole(folder: Path, *, thorough: bool = False) -> bool:
    """Whether a trial's folder has its files, undamaged."""
    return all(files.is_whole(folder / name, thorough=thorough) for name in _names(folder))


def mirror(source: Path, target: Path) -> None:
    """Make `target` a copy of a trial's files, and leave whatever else it holds.

    Its card goes first and comes back last, so that two models are never read as one.
    """
    stale = [
        name
        for name in _names(source)
        if not ((target / name).is_file() and filecmp.cmp(source / name, target / name, False))
    ]
    filecmp.clear_cache()
    if not stale or not is_whole(source, thorough=True):
        return
    (target / CARD).unlink(missing_ok=True)
    for name in [*(name for name in stale if name != CARD), CARD]:
        with files.atomic(target / name) as scratch:
            shutil.copyfile(source / name, scratch)
