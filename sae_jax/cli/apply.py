"""`sae-jax apply`: a saved model on new examples."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from sae_jax.cli import runtime
from sae_jax.data import read_inputs
from sae_jax.errors import UsageError
from sae_jax.storage import files
from sae_jax.studies.model import load


def apply(model_path: str, source: str, output: str, decimal: str | None) -> int:
    target = Path(output)
    if target.suffix.lower() != ".npz" or target.is_dir():
        raise UsageError(f"The output, {output}, must be the name of an .npz file.")
    if target.exists() and not _is_earlier_output(target):
        raise UsageError(f"{output} exists and holds other data. Name another output file.")
    runtime.enable_compilation_cache()
    model = load(model_path)
    inputs = read_inputs(source, model.reading | ({"decimal": decimal} if decimal else {}))
    arrays: dict[str, Any] = model.outputs(inputs.x)
    if inputs.files is not None:
        arrays["files"] = np.array(inputs.files)
    with files.atomic(target) as scratch, scratch.open("wb") as handle:
        np.savez(handle, **arrays)
    print(f"Wrote {', '.join(arrays)} for {len(inputs.x):,} examples to {output}")
    return 0


def _is_earlier_output(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return not path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return set(archive.namelist()) <= {"features.npy", "predictions.npy", "files.npy"}
