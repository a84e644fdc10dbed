"""The studies by name. Each is imported on first use, so that importing this module is quick."""

import importlib
from typing import TYPE_CHECKING

from sae_jax.errors import UsageError

if TYPE_CHECKING:
    from sae_jax.studies.study import AnyStudy

SUMMARIES = {
    "learn": "sparse autoencoders on unlabelled rows, activations or images",
    "features": "learn patch filters, convolve and pool, classify",
    "classify": "pre-train autoencoders, fine-tune a classifier",
    "correlate": "correlated codes of two views",
    "map": "predict one view from the other",
}


def study_named(name: str) -> AnyStudy:
    if name not in SUMMARIES:
        raise UsageError(f"There is no study named {name!r}. Choose from {', '.join(SUMMARIES)}.")
    return importlib.import_module(f"{__name__}.{name}.study").STUDY
