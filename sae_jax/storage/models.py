"""A saved model: `model.json` and `weights.npz` in one folder."""

from pathlib import Path
from typing import Any

from sae_jax.errors import UsageError
from sae_jax.storage import files

FORMAT_VERSION = 1


def read_versioned(path: Path) -> dict[str, Any]:
    """A JSON file of this package, unless a later release wrote it."""
    content = files.read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path} was not written by sae-jax. Name another folder.")
    if content["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade sae-jax."
        )
    return content


def write_model(folder: Path, card: dict[str, Any], weights: Any) -> None:
    """Fill `folder`, which the caller makes appear atomically."""
    folder.mkdir()
    (folder / "model.json").write_text(files.to_json({"format_version": FORMAT_VERSION} | card))
    files.write_tree(folder / "weights.npz", weights)


def read_model(folder: Path) -> tuple[dict[str, Any], Any]:
    """The card and weights of a model's folder, or of the selected model in a run's folder."""
    for candidate in (folder, folder / "models" / "best"):
        if (candidate / "model.json").is_file():
            card = read_versioned(candidate / "model.json")
            del card["format_version"]
            return card, files.read_tree(candidate / "weights.npz")
    raise UsageError(f"{folder} holds no model. Name a folder such as RUN/models/best.")
