"""The 8 x 8 handwritten digits that ship with scikit-learn."""

import importlib.util
from pathlib import Path

import numpy as np

from sae_jax.data.contents import Contents

_LEVELS = 16


def read() -> Contents:
    # `load_digits` reads this same file, but importing scikit-learn takes about a second.
    spec = importlib.util.find_spec("sklearn")
    assert spec is not None and spec.origin is not None, "scikit-learn is a dependency"
    path = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(path, delimiter=",", dtype=np.int32)
    pixels = np.round(table[:, :-1] * (255 / _LEVELS)).astype(np.uint8)
    return Contents(pixels.reshape(-1, 8, 8, 1), table[:, -1])
