"""New examples, read the way a model's training data was."""

from typing import Any, NamedTuple

import numpy as np

from sae_jax.data import forms
from sae_jax.data.contents import Request
from sae_jax.data.examples import check_finite, halves


class Inputs(NamedTuple):
    """Examples in the input's own order, and the file of each if they came from image files."""

    x: np.ndarray
    files: list[str] | None


def read_inputs(path_or_name: str, reading: dict[str, Any]) -> Inputs:
    """Every example of any form that `--data` takes, with or without labels.

    `reading` is the `Dataset.reading` of the model's training data. Image files are converted
    to its size and channels. Arrays are resized only if training resized its own, so that one of
    the wrong shape reaches the model, which explains it.
    """
    size = tuple(reading["shape"][:2]) if reading.get("resized") else None
    request = Request("inputs", image_size=size, trained=reading)
    contents = forms.read(path_or_name, request)
    x = contents.x
    check_finite(x, path_or_name)
    if reading.get("halves") and list(x.shape[1:]) == reading["shape"]:
        x = halves(x)[0]
    return Inputs(x, contents.files)
