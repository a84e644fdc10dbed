"""What the readers hand to the studies."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

UNLABELLED = -1


class Split(NamedTuple):
    """Examples and their targets.

    `x` is (n, height, width, channels) for images and (n, columns) for a table. Bytes in an
    image are pixels from 0 to 255; every other array is floating point, in the data's own units.
    `y` holds int32 class numbers (`UNLABELLED` where there is none), or the second view.
    """

    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    """The splits of one data set. A split that was not asked for has no rows."""

    train: Split
    validation: Split
    test: Split
    classes: tuple[Any, ...] = ()
    """The label of each class number, as Python strings or numbers; empty for two views."""
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    """JSON: what `read_inputs` needs to read new examples the way these were read."""
    description: dict[str, Any] = dataclasses.field(default_factory=dict)
    """JSON: source, fingerprint, order, split sizes, and `notes` on what was carved out."""
