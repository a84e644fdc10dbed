"""`sae-jax apply`: a saved model on new examples, a block of them at a time."""

import contextlib
import dataclasses
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from sae_jax.data import NewExamples, Source, TableSchema, read_inputs
from sae_jax.errors import UsageError, printable
from sae_jax.storage import files
from sae_jax.studies import external_test
from sae_jax.studies.model import Model

_CELLS_AT_ONCE = 2**18


def _output_blocks(model: Model, inputs: NewExamples, view: int) -> Iterator[dict[str, np.ndarray]]:
    for x, ids, sheet in inputs.blocks(model.predictor.examples_at_once):
        arrays = {"features": model.predictor.features(x, view)}
        if model.predicts:
            scores = model.predictor.outputs(x, arrays["features"])
            arrays["predictions"] = model.to_predictions(scores, sheet)
            if model.classes:
                arrays |= {"scores": scores, "probabilities": model.predictor.probabilities(scores)}
        yield arrays | {"ids": ids} | ({} if inputs.files is None else {"files": ids})


def _write_npz(model: Model, inputs: NewExamples, view: int, path: Path) -> list[str]:
    """An .npz holds one array after another, so the blocks of each wait in a temporary file."""
    with contextlib.ExitStack() as stack, zipfile.ZipFile(path, "w") as archive:
        waiting, empty = {}, dict[str, np.ndarray]()
        for arrays in _output_blocks(model, inputs, view):
            for name, block in arrays.items():
                if name not in waiting:
                    waiting[name] = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                np.save(waiting[name], block, allow_pickle=False)
                # Joining empty blocks finds a dtype that holds the longest text of any block.
                empty[name] = np.concatenate([empty.get(name, block[:0]), block[:0]])
        for name, file in waiting.items():
            header = np.lib.format.header_data_from_array_1_0(empty[name])
            header |= {"shape": (len(inputs.x), *empty[name].shape[1:]), "fortran_order": False}
            with file, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                end, _ = file.tell(), file.seek(0)
                while file.tell() < end:
                    member.write(np.load(file).astype(empty[name].dtype).tobytes())
    return [*waiting]


def _write_csv(model: Model, inputs: NewExamples, view: int, path: Path) -> list[str]:
    has_target = bool(model.target or (model.predicts and model.classes))
    with path.open("w", encoding="utf-8", newline="") as file:
        for x, ids, sheet in inputs.blocks(model.predictor.examples_at_once):
            values = model.predictor.outputs(x) if has_target else model.predictor.features(x, view)
            leading, values = {"id": ids}, values.reshape(len(x), np.prod(values.shape[1:]))
            if model.classes:
                leading["prediction"] = model.to_predictions(values, sheet)
                names = [f"{kind}_{c}" for kind in ("score", "probability") for c in model.classes]
                values = np.c_[values, model.predictor.probabilities(values).astype(values.dtype)]
            elif isinstance(target := model.target, TableSchema):
                names, values = target.names, model.to_predictions(values, sheet)
            else:
                kind = "pixel" if has_target else "feature"
                names = [f"{kind}_{n + 1}" for n in range(values.shape[1])]
            if not file.tell():
                file.write(files.csv_lines([[*leading, *names]]))
            for start in range(0, len(x), step := max(1, _CELLS_AT_ONCE // len(names))):
                columns = [cells[start : start + step] for cells in (*leading.values(), *values.T)]
                file.write(files.csv_lines(zip(*columns, strict=True)))
    return [*leading, *names[:3], *["..."] * (len(names) > 3)]


def _write_parquet(model: Model, inputs: NewExamples, _: int, path: Path) -> list[str]:
    """Write each example's active units and their values. Units are numbered as the features."""
    import pyarrow as pa
    from pyarrow import parquet

    from sae_jax.studies.learn.coder import Coder

    if not isinstance(coder := model.predictor, Coder):
        raise UsageError("Parquet is for the sparse codes of learn. Name an .npz or a .csv file.")
    with contextlib.ExitStack() as stack:
        file = None
        for x, ids, _sheet in inputs.blocks(8 * coder.examples_at_once):
            codes = coder.sparse_codes(coder.tiling.rows(x))
            codes = codes.reshape(len(x), coder.tiling.tiles * codes.shape[1]).tocsr()
            lists = {"units": codes.indices.astype("i4"), "values": codes.data}
            starts = codes.indptr.astype("i4")
            table = pa.table(
                {"id": ids} | {n: pa.ListArray.from_arrays(starts, v) for n, v in lists.items()}
            )
            # Floats rarely repeat, so Parquet's dictionary encoding would only make them larger.
            options = {"compression": "zstd", "use_dictionary": ["units.list.element"]}
            file = file or stack.enter_context(parquet.ParquetWriter(path, table.schema, **options))
            file.write_table(table)
    return table.column_names


_WRITERS = {".npz": _write_npz, ".csv": _write_csv, ".parquet": _write_parquet}
"""Each returns the names of the arrays or columns that it wrote."""


def apply(model: Model, source: Source, output: str, view: int) -> None:
    target = files.local_path(output)
    write = _WRITERS.get(target.suffix.lower())
    if write is None or target.is_dir():
        raise UsageError(
            f"The output, {output}, must be the name of an .npz, .csv or .parquet file."
        )
    if target.exists() and Path(str(source.data)).exists() and target.samefile(str(source.data)):
        raise UsageError(f"{output} is the input, and holds other data. Name another file.")
    files.refuse_foreign(target)
    inputs = read_inputs(dataclasses.replace(source, data2=None), model.schema(view))
    with jax.enable_x64(model.x64), files.output_file(target) as scratch:
        model.check_range(inputs.x, view, inputs.ids)
        is_tested = source.label is not None or source.data2 is not None
        findings = external_test.score(model, source, inputs) if is_tested else []
        written = printable(", ".join(write(model, inputs, view, scratch)))
    print(f"Wrote {written} for {len(inputs.x):,} examples to {output}")
    for finding in findings:
        print(printable(finding))
