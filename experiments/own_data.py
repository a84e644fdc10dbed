"""Each study with only --data, on sets that no default was tuned on; then on ten times the data.

python -m experiments.own_data [--cifar=DIR/cifar-10-batches-bin]
"""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from absl import app, flags
from PIL import Image
from sklearn import datasets

from sae_jax.data import Source, load_labelled

_CIFAR = flags.DEFINE_string("cifar", None, "CIFAR-10, to measure time and memory at scale.")
_SCALED = {
    "features --hidden=64 --solver=adam --stride=2 --folds=1 --svm_c=0.01": (1, 10),
    "classify --layers=64 --epochs=3 --pretrain_epochs=1 --batch_size=128": (1, 10),
    "correlate --layers=64 --epochs=3 --components=10": (0.1, 1),
    "map --layers=64 --epochs=3 --batch_size=128": (0.1, 1),
}


def run(folder: Path, *arguments: str) -> None:
    print("\n$ sae-jax", *arguments, flush=True)
    started = time.monotonic()
    child = subprocess.Popen([sys.executable, "-m", "sae_jax", *arguments], cwd=folder)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("That command failed.")
    print(f"{time.monotonic() - started:.0f} s, {usage.ru_maxrss / 2**20:.1f} GiB")


def write_table(path: Path, x: np.ndarray, labels: np.ndarray | None = None) -> None:
    header, rows = [f"c{i}" for i in range(x.shape[1])], x.astype(str)
    if labels is not None:
        header, rows = [*header, "kind"], np.column_stack([rows, labels])
    np.savetxt(path, rows, "%s", ",", header=",".join(header), comments="")


def write_crops(folder: Path) -> None:
    """Pictures of 48x40 pixels, whose class is the quarter of the photograph they come from."""
    rng = np.random.default_rng(0)
    for index, photo in enumerate(datasets.load_sample_images().images):
        for quarter, part in enumerate(np.split(photo, 4, axis=1)):
            (target := folder / f"photo{index}_{quarter}").mkdir(parents=True)
            for number, (top, left) in enumerate(rng.integers([380, 120], size=(80, 2))):
                Image.fromarray(part[top : top + 48, left : left + 40]).save(
                    target / f"{number}.JPG"
                )


def defaults(folder: Path) -> None:
    wine, cancer = datasets.load_wine(), datasets.load_breast_cancer()
    write_crops(folder / "crops")
    write_table(folder / "wine.csv", wine.data, wine.target_names[wine.target])
    write_table(folder / "cancer.csv", cancer.data, cancer.target_names[cancer.target])
    write_table(folder / "means.csv", cancer.data[:, :10])
    write_table(folder / "worst.csv", cancer.data[:, 20:])
    run(folder, "features", "--data=crops")
    for table in ("wine.csv", "cancer.csv"):
        run(folder, "classify", f"--data={table}", "--label=kind")
    for study in ("correlate", "map"):
        run(folder, study, "--data=means.csv", "--data2=worst.csv")


def write_sizes(folder: Path, cifar: str) -> None:
    data = load_labelled(Source(cifar), validation=False)
    for size in (0.1, 1, 10):
        with zipfile.ZipFile(folder / f"x{size}.npz", "w") as archive:
            names = "x_train", "y_train", "x_test", "y_test"
            arrays = data.train.x, data.train.y, data.test.x, data.test.y
            for name, array in zip(names, arrays, strict=True):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array[np.arange(int(size * len(array))) % len(array)])


def scale(folder: Path, cifar: str) -> None:
    """Classifiers go up to ten times CIFAR-10, and the two views from a tenth of it to all."""
    # In a process of its own, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as writer:
        writer.submit(write_sizes, folder, cifar).result()
    for command, sizes in _SCALED.items():
        for size in sizes:
            run(folder, *command.split(), f"--data=x{size}.npz", "--nobaseline", "--noreport")


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        defaults(Path(folder))
        if _CIFAR.value:
            scale(Path(folder), str(Path(_CIFAR.value).resolve()))


if __name__ == "__main__":
    app.run(main)
