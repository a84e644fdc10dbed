"""`sae-jax apply`: a saved model on new examples."""

from pathlib import Path

import jax
import numpy as np

from sae_jax.data import Inputs, Source, TableSchema
from sae_jax.errors import UsageError
from sae_jax.storage import files, outputs
from sae_jax.studies import study_named
from sae_jax.studies.model import Model

_CSV_CELLS = 2**18
"""Written at once."""


def _write_arrays(model: Model, inputs: Inputs, view: int, path: Path) -> str:
    arrays = {"features": model.predictor.features(inputs.x, view)}
    if model.predicts:
        scores = model.predictor.outputs(inputs.x, arrays["features"])
        arrays |= {"predictions": model.decide(scores)} | (
            {"scores": scores} if model.classes else {}
        )
    arrays |= {"ids": inputs.ids} | (
        {} if inputs.files is None else {"files": np.array(inputs.files)}
    )
    with path.open("wb") as handle:
        np.savez(handle, allow_pickle=False, **arrays)
    return ", ".join(arrays)


def _write_table(model: Model, inputs: Inputs, view: int, path: Path) -> str:
    has_target = model.predicts and bool(model.classes or model.schemas[1:])
    values = model.outputs(inputs.x) if has_target else model.predictor.features(inputs.x, view)
    leading, values = {"id": inputs.ids}, values.reshape(len(values), -1)
    if model.classes:
        leading["prediction"] = model.decide(values)
        names = [f"score_{label}" for label in model.classes]
    elif has_target and isinstance(target := model.schemas[1], TableSchema):
        names = target.names
    else:
        names = [f"{'pixel' if has_target else 'feature'}_{n + 1}" for n in range(values.shape[1])]
    with path.open("w", encoding="utf-8", newline="") as handle:
        handle.write(files.csv_lines([[*leading, *names]]))
        for start in range(0, len(values), step := max(1, _CSV_CELLS // len(names))):
            columns = [column[start : start + step] for column in (*leading.values(), *values.T)]
            handle.write(files.csv_lines(zip(*columns, strict=True)))
    return ", ".join([*leading, *names[:3], *["..."] * (len(names) > 3)])


def apply(model: Model, source: Source, output: str, view: int) -> int:
    target = files.local_path(output)
    write = {".npz": _write_arrays, ".csv": _write_table}.get(target.suffix.lower())
    if write is None or target.is_dir():
        raise UsageError(f"The output, {output}, must be the name of an .npz or a .csv file.")
    if target.exists() and Path(str(source.data)).exists() and target.samefile(str(source.data)):
        raise UsageError(f"{output} is the input, and holds other data. Name another file.")
    outputs.refuse_foreign(target)
    inputs = study_named(model.study).inputs(source, model.schema(view))
    with jax.enable_x64(model.x64), outputs.output_file(target) as scratch:
        written = write(model, inputs, view, scratch)
    print(f"Wrote {written} for {len(inputs.x):,} examples to {output}")
    return 0
