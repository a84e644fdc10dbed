"""Each study's whole command beside a script that does the same job, start-up included."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.benchmarks.harness import Data, Row, timed, warm
from sae_jax.data import Dataset
from sae_jax.studies import study_named

_FEW_ROWS, _ALSO_SMALL = 503, ("classify", "map")
# The flags, the peer, the score to compare, and the rows of the large run.
_JOBS = {
    "features": (
        "--hidden=77 --patch_size=5 --solver=adam --iterations=1000 --svm_c=0.01 --folds=0",
        "PyTorch and SciPy",
        "test_accuracy",
        9001,
    ),
    "classify": (
        "--preset=mohammadi --only=ann --layers=150:70 --batch_size=24 --epochs=6",
        "PyTorch",
        "val_accuracy",
        40_009,
    ),
    "correlate": ("--method=cca --components=17 --ridge=1e-4", "SciPy", "test_correlation", 40_009),
    "map": ("--method=kernel_ridge --ridge=1e-4 --gamma=0.5", "SciPy", "test_mse", 12_007),
}


def _save(path: Path, data: Dataset, rows: int) -> None:
    x, y = data.train.x, data.train.y
    parts = {"train": slice(rows), "val": slice(-4000, -2000), "test": slice(-2000, None)}
    if not len(data.validation.x):
        del parts["val"]
    arrays = {f"{n}_{split}": a[p] for split, p in parts.items() for n, a in (("x", x), ("y", y))}
    np.savez(path, allow_pickle=False, **arrays)


def _python(folder: Path, *arguments: object) -> str:
    """With the caches in `folder`."""
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env=environment, stderr=subprocess.PIPE, text=True)


def _score(run: Path, column: str) -> float:
    return float(np.genfromtxt(run / "results.csv", delimiter=",", names=True)[column])


def _row(study: str, rows: int, data: Dataset, folder: Path) -> Row:
    (flags, peer, column, _), arrays = _JOBS[study], folder / "data.npz"
    _save(arrays, data, rows)
    python = functools.partial(_python, folder, "-m")
    plain = study, *flags.split(), f"--data={arrays}", "--nobaseline", "--noreport"
    first, _ = timed(lambda: python("sae_jax", *plain, f"--out={folder / 'cold'}"))
    ours, _ = timed(lambda: python("sae_jax", *plain, f"--out={folder / 'warm'}"))
    settings = folder / "settings.json"
    config = json.loads((folder / "warm/config.json").read_text())
    settings.write_text(json.dumps(config["settings"]))
    own = _score(folder / "warm", column)
    script = "experiments.benchmarks.peer_scripts"
    theirs, score = timed(lambda: python(script, study, arrays, settings))
    quality = f"Score {own:.4f}, {float(score):.4f}; {first:.1f} s cold"
    return Row(f"`{study}`, {rows:,} examples", ours, peer, theirs, quality)


def commands(data: Data) -> Iterator[Row]:
    """Whole commands, with start-up and a warm compilation cache."""
    for study, (*_, many_rows) in _JOBS.items():
        source = {"features": data.cifar, "classify": data.mnist}.get(study, data.halves)
        for rows in (_FEW_ROWS, many_rows) if study in _ALSO_SMALL else (many_rows,):
            with tempfile.TemporaryDirectory() as folder:
                yield _row(study, rows, source, Path(folder))


def _small_tables(folder: Path, rows: int, columns: int) -> dict[str, tuple[str, list[str]]]:
    """For each study, its linear method and the flags of generated CSV files."""
    rng = np.random.default_rng(0)
    factors = rng.standard_normal((rows, 4))
    x, y = (
        factors @ rng.standard_normal((4, n)) + 3 * rng.standard_normal((rows, n))
        for n in (columns, 10)
    )
    for name, table in {"x": x, "y": y, "both": np.c_[x, factors.argmax(axis=1)]}.items():
        header = ",".join(f"{name}{n}" for n in range(table.shape[1]))
        np.savetxt(folder / f"{name}.csv", table, "%.6g", ",", header=header, comments="")
    views = [f"--data={folder / 'x.csv'}", f"--data2={folder / 'y.csv'}"]
    labelled = [f"--data={folder / 'both.csv'}", f"--label=both{columns}"]
    return {"classify": ("linear", labelled), "correlate": ("cca", views), "map": ("ridge", views)}


def _second_run(folder: Path, name: str, *flags: str) -> tuple[float, Path]:
    outs = iter(folder / f"{name}-{number}" for number in range(3))
    job = lambda: _python(folder, "-m", "sae_jax", *flags, f"--out={next(outs)}")  # noqa: E731
    return warm(job, 1)[0], folder / f"{name}-1"


def small_data(data: Data) -> Iterator[Row]:
    """Defaults on small tables, as whole commands with their reports."""
    for rows, columns in ((64, 3116), (150, 80)):
        with tempfile.TemporaryDirectory() as scratch:
            for study, (plain, flags) in _small_tables(
                folder := Path(scratch), rows, columns
            ).items():
                ours, own = _second_run(folder, study, study, *flags)
                theirs, other = _second_run(folder, plain, study, *flags, f"--method={plain}")
                column = f"test_{study_named(study).metric.name}"
                quality = f"Score {_score(own, column):.4g}, {_score(other, column):.4g}"
                work = f"`{study}`, {rows} x {columns:,}"
                yield Row(work, ours, f"`--method={plain}`", theirs, quality)


def start_up(data: Data) -> Iterator[Row]:
    """Fixed costs."""
    with tempfile.TemporaryDirectory() as scratch:
        _, flags = _small_tables(folder := Path(scratch), 600, 12)["map"]
        importing, _ = warm(lambda: _python(folder, "-c", "import jax"))
        for name, more in {
            "`--help`": "--help",
            "A ridge `map` of 600 rows": "--report",
            "The same with no report": "--noreport",
        }.items():
            ours, _ = _second_run(folder, more, "map", "--method=ridge", *flags, more)
            yield Row(name, ours, "`import jax`", importing, "")
