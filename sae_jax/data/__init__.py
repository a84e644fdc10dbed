"""Named sets, files and arrays into NumPy splits. See docs/data.md for the forms."""

from sae_jax.data.dataset import UNLABELLED, Dataset, Split
from sae_jax.data.examples import as_examples
from sae_jax.data.inputs import Inputs, read_inputs
from sae_jax.data.loading import from_arrays, load_labelled, load_paired
from sae_jax.data.source import Source

__all__ = [
    "UNLABELLED",
    "Dataset",
    "Inputs",
    "Source",
    "Split",
    "as_examples",
    "from_arrays",
    "load_labelled",
    "load_paired",
    "read_inputs",
]
