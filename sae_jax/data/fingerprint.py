"""A short name for a data set's content."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from sae_jax.data.limits import row_blocks


def fingerprint(arrays: Iterable[np.ndarray], facts: Any) -> str:
    """A hash of every value in `arrays`, their shapes and types, and the JSON `facts`."""
    digest = hashlib.sha256(json.dumps(facts).encode())
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        for block in row_blocks(array):
            digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()[:16]
