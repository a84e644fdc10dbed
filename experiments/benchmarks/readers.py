"""Each reader beside the plainest quick way to get the same arrays. Ours also check and split."""

import functools
import gzip
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from pyarrow import csv

from experiments.benchmarks.harness import Data, Row, timed
from sae_jax.data import Source, load_labelled
from sae_jax.kernels.compiler import cores


def _row(work: str, source: Source, peer: str, read: Callable[[], np.ndarray]) -> Row:
    ours, loaded = timed(lambda: load_labelled(source, validation=False), 2)
    theirs, x = timed(read, 2)
    sums = sum(split.x.sum(dtype=float) for split in (loaded.train, loaded.test))
    return Row(work, ours, peer, theirs, f"Sums {abs(sums / x.sum(dtype=float) - 1):.0e} apart")


def _pyarrow(path: Path) -> np.ndarray:
    table = csv.read_csv(path)
    table["kind"].dictionary_encode()
    return np.column_stack(table.drop_columns("kind").columns)


def _pillow(folder: Path) -> np.ndarray:
    def decode(paths: np.ndarray) -> np.ndarray:
        return np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths])

    paths = np.array(sorted(folder.glob("*/*")))
    # Threads pay only where decoding takes longer than Python's own work on a file.
    with ThreadPoolExecutor(cores() if paths[0].stat().st_size > 10_000 else 1) as threads:
        return np.concatenate(list(threads.map(decode, np.array_split(paths, 16))))


def _own_files(data: Data, folder: Path) -> Iterator[Row]:
    import pandas

    rng, images, labels = np.random.default_rng(0), data.cifar.train.x, data.cifar.train.y
    for rows, columns in ((211, 5), (500_009, 13), (3001, 2003)):
        table, path = pandas.DataFrame(rng.random((rows, columns))), folder / "table.csv"
        table = table.add_prefix("c").assign(kind=rng.choice(["ash", "elm", "oak"], rows))
        table.to_csv(path, index=False, float_format="%.6g")
        source, read = Source(str(path), label="kind"), functools.partial(_pyarrow, path)
        yield _row(f"Read CSV, {rows:,} x {columns:,}", source, "pyarrow", read)
    for kind, count, size in (("png", 9001, (37, 29)), ("jpg", 1201, (401, 303))):
        for number, (image, label) in enumerate(zip(images[:count], labels, strict=False)):
            (target := folder / kind / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).resize(size).save(target / f"{number}.{kind}", quality=95)
        work = f"Read {count:,} {kind.upper()} files of {size[0]} x {size[1]}"
        read = functools.partial(_pillow, folder / kind)
        yield _row(work, Source(str(folder / kind)), "Pillow", read)
    np.savez_compressed(bundle := folder / "images.npz", x=images, y=labels)
    yield _row("Read .npz, 154 MB", Source(str(bundle)), "NumPy", lambda: np.load(bundle)["x"])


def _publishers(cifar: Path, mnist: Path) -> Iterator[Row]:
    def batches() -> np.ndarray:
        parts = [np.fromfile(path, np.uint8).reshape(-1, 3073) for path in cifar.glob("*.bin")]
        return np.concatenate(parts)[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()

    def idx() -> np.ndarray:
        parts = [gzip.decompress(path.read_bytes())[16:] for path in mnist.glob("*images*.gz")]
        return np.frombuffer(b"".join(parts), np.uint8)

    if cifar.exists():
        yield _row("Read CIFAR-10", Source(str(cifar)), "NumPy", batches)
    if mnist.exists():
        yield _row("Read MNIST", Source(str(mnist)), "gzip", idx)


def readers(data: Data) -> Iterator[Row]:
    """Readers."""
    with tempfile.TemporaryDirectory() as folder:
        yield from _own_files(data, Path(folder))
    if data.folder:
        yield from _publishers(data.folder / "cifar-10-batches-bin", data.folder / "mnist")
