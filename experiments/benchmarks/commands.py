"""Each study's whole command beside a script that does the same job, start-up included."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments.benchmarks.harness import Data, Row, timed
from sae_jax.data import Dataset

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


def _row(study: str, rows: int, data: Dataset, folder: Path) -> Row:
    (flags, peer, column, _), arrays = _JOBS[study], folder / "data.npz"
    _save(arrays, data, rows)
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}

    def python(*arguments: object) -> str:
        command = [sys.executable, "-m", *map(str, arguments)]
        return subprocess.check_output(command, env=environment, stderr=subprocess.PIPE, text=True)

    plain = study, *flags.split(), f"--data={arrays}", "--nobaseline", "--noreport"
    first, _ = timed(lambda: python("sae_jax", *plain, f"--out={folder / 'cold'}"))
    ours, _ = timed(lambda: python("sae_jax", *plain, f"--out={folder / 'warm'}"))
    settings = folder / "settings.json"
    config = json.loads((folder / "warm/config.json").read_text())
    settings.write_text(json.dumps(config["settings"]))
    own = np.genfromtxt(folder / "warm/results.csv", delimiter=",", names=True)[column]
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
