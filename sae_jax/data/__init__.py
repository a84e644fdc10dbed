"""Loads named sets, files, arrays and data frames as views of the same rows. See docs/data.md.

`loading` has the entry points. It has `readers` read each view, `joining` line the views up, and
`assembly` split them and fit their schemas.
"""

from sae_jax.data.arrays import as_examples
from sae_jax.data.dataset import UNLABELLED, DataDescription, Dataset, NewExamples, Samples, Split
from sae_jax.data.loading import (
    from_arrays,
    load_labelled,
    load_paired,
    load_unlabelled,
    read_inputs,
)
from sae_jax.data.schemas import ImageSchema, JoinedSchema, Schema, TableSchema, schema_from_json
from sae_jax.data.source import Data, SelectedArray, Source

__all__ = [
    "UNLABELLED",
    "Data",
    "DataDescription",
    "Dataset",
    "ImageSchema",
    "JoinedSchema",
    "NewExamples",
    "Samples",
    "Schema",
    "SelectedArray",
    "Source",
    "Split",
    "TableSchema",
    "as_examples",
    "from_arrays",
    "load_labelled",
    "load_paired",
    "load_unlabelled",
    "read_inputs",
    "schema_from_json",
]
