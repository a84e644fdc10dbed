"""Small sets in the publishers' layouts."""

import gzip
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.loopback_store import bucket  # noqa: F401


class Published(NamedTuple):
    folder: Path
    x: np.ndarray
    y: np.ndarray


def _random_set(shape, classes):
    """50 training examples, then 10 test examples."""
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.permutation(classes) for _ in range(60 // classes)]).astype(np.uint8)
    return rng.integers(0, 256, (60, *shape), dtype=np.uint8), y


def _cifar_records(x, *labels):
    return np.column_stack([*labels, x.transpose(0, 3, 1, 2).reshape(len(x), -1)]).tobytes()


@pytest.fixture
def cifar10(tmp_path):
    x, y = _random_set((32, 32, 3), 10)
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for i, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        rows = slice(10 * i, 10 * i + 10)
        (folder / f"{name}.bin").write_bytes(_cifar_records(x[rows], y[rows]))
    (folder / "batches.meta.txt").write_text("\n".join("jihgfedcba") + "\n\n")
    return Published(folder, x, y)


@pytest.fixture
def cifar100(tmp_path):
    x, y = _random_set((32, 32, 3), 5)
    y = y * 20
    folder = tmp_path / "cifar-100-binary"
    folder.mkdir()
    for name, rows in (("train", slice(50)), ("test", slice(50, None))):
        (folder / f"{name}.bin").write_bytes(_cifar_records(x[rows], y[rows] // 5, y[rows]))
    (folder / "fine_label_names.txt").write_text("".join(f"fine{i}\n" for i in range(100)))
    return Published(folder, x, y)


@pytest.fixture
def mnist(tmp_path):
    x, y = _random_set((6, 7), 5)
    folder = tmp_path / "idx"
    folder.mkdir()
    for split, rows in (("train", slice(50)), ("t10k", slice(50, None))):
        for kind, array in (("images", x[rows]), ("labels", y[rows])):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes()))
    return Published(folder, x[..., None], y)


@pytest.fixture
def npz(tmp_path):
    """Saves arrays, and returns the file's path."""

    def save(name="data.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return str(tmp_path / name)

    return save


@pytest.fixture
def csv(tmp_path):
    """Saves text, or columns by their names, and returns the file's path."""

    def save(text=None, name="table.csv", encoding="utf-8", **columns):
        if text is None:
            rows = [columns, *zip(*columns.values(), strict=True)]
            text = "".join(",".join(map(str, row)) + "\n" for row in rows)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return save
