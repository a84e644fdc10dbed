"""Every kind of shard gives back the rows that its own library wrote."""

import re

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from sae_jax.errors import UsageError
from sae_jax.streaming.shards import ShardRows, shard_files
from sae_jax.streaming.splits import group_column, split

X = np.random.default_rng(0).normal(size=(60, 5)).astype(np.float32)


def lists(x):
    values = pa.array(x.ravel())
    for length in x.shape[:0:-1]:
        values = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, length), values)
    return values


def write_stream(path, x):
    table = pa.table({"token_ids": lists(np.zeros((len(x), 2), np.int32)), "hook": lists(x)})
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


WRITERS = {
    "plain.npy": np.save,
    "stored.npz": lambda path, x: np.savez(path, labels=np.arange(len(x)), x=x),
    "packed.npz": lambda path, x: np.savez_compressed(path, embeddings=x),
    "a.safetensors": lambda path, x: safetensors.numpy.save_file({"a": np.arange(3), "b": x}, path),
    "a.parquet": lambda path, x: pq.write_table(pa.table({"v": lists(x)}), path, row_group_size=7),
    "stream.arrow": write_stream,
    "packed.feather": lambda path, x: pyarrow.feather.write_feather(
        pa.table({"v": lists(x)}), path, compression="zstd"
    ),
}


def opened(folder, **options):
    return ShardRows(shard_files(folder), **options)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(30, 5), (10, 3, 5)])
def test_any_rows_come_back_in_any_order(tmp_path, name, dtype, shape):
    if dtype is ml_dtypes.bfloat16 and name.endswith(("parquet", "arrow", "feather")):
        dtype = np.float64  # Arrow has no bfloat16.
    x = X.astype(dtype)
    for number, half in enumerate(np.split(x, 2)):
        WRITERS[name](tmp_path / f"{number}{name}", half.reshape(shape))
    numbers = np.r_[np.random.default_rng(1).integers(60, size=40), 25:35]
    rows = opened(tmp_path)
    assert (len(rows), rows.dtype) == (60, dtype)
    np.testing.assert_array_equal(rows.take(numbers), x[numbers])


def test_the_fingerprint_follows_the_values_and_not_the_format(tmp_path):
    prints = []
    for name, x in (("plain.npy", X), ("a.parquet", X), ("stream.arrow", X + np.eye(60, 5, -57))):
        WRITERS[name](tmp_path / name, x.astype(np.float32))
        prints.append(opened(tmp_path / name).fingerprint())
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fault", ["cut", "nan", "width", "junk"])
def test_a_bad_shard_is_named(tmp_path, name, fault):
    WRITERS[name](tmp_path / f"0{name}", X)
    bad, x = tmp_path / f"1{name}", X[:, :4].copy() if fault == "width" else X.copy()
    x[41, 2] = np.nan if fault == "nan" else 0
    WRITERS[name](bad, x)
    if fault in ("cut", "junk"):
        bad.write_bytes(bad.read_bytes()[:-200] if fault == "cut" else b"not a shard at all")
    with pytest.raises(UsageError, match=re.escape(str(bad)) + (".*row 41" * (fault == "nan"))):
        opened(tmp_path).fingerprint()


def test_a_shard_that_changes_during_a_run_is_named(tmp_path):
    np.save(tmp_path / "a.npy", X)
    rows = opened(tmp_path)
    np.save(tmp_path / "a.npy", X[1:])
    with pytest.raises(UsageError, match=r"a\.npy: it has changed"):
        rows.take(np.arange(3))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": lists(X), "b": lists(X)}, "a, b; name one with --columns"),
        ({"a": [[1.0, 2.0], [3.0]]}, "differ in length"),
        ({"a": [[1.0, 2.0], None]}, "missing"),
        ({"a": [[1.0, None], [1.0, 2.0]]}, "missing"),
        ({"a": [[1, 2], [3, 4]]}, "no rows of floats"),
    ],
)
def test_a_table_that_is_not_one_matrix_is_refused(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=message):
        opened(tmp_path)


def test_rows_are_named_by_text_or_id_or_place(tmp_path):
    columns = {"v": lists(X[:2]), "text": ["cat", "dog"], "key": [7, 8]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    np.save(tmp_path / "b.npy", X.reshape(20, 3, 5))
    assert opened(tmp_path).names(np.array([9, 1])) == ["b.npy[2][1]", "dog"]
    assert opened(tmp_path / "a.parquet", id_column="key").names(np.array([1])) == ["8"]


def test_a_group_stays_in_one_split_across_shards(tmp_path):
    groups = np.random.default_rng(0).integers(20, size=(2, 60))
    for number, part in enumerate(groups):
        np.savez(tmp_path / f"{number}.npz", x=X, groups=part)
    rows = opened(tmp_path)
    parts = [part.blocks.numbers() for part in split(rows, group_column(rows, None), 99).values()]
    assert sorted(np.concatenate(parts)) == list(range(120))
    assert sum(len(set(groups.ravel()[numbers])) for numbers in parts) == len(np.unique(groups))
    assert all(12 <= len(numbers) < 24 for numbers in parts[1:])


def test_given_test_rows_are_the_test_split(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X[:50], x_test=X[50:])
    rows = opened(tmp_path)
    parts = split(rows, None, 99)
    np.testing.assert_array_equal(rows.take(parts["test"].blocks.numbers()), X[50:])
    assert (parts["train"].blocks.rows, parts["validation"].blocks.rows) == (45, 5)


def test_a_folder_named_test_is_the_test_split(tmp_path):
    for name, x in (("train", X[:50]), ("test", X[50:])):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", x)
    rows = opened(tmp_path)
    np.testing.assert_array_equal(rows.take(split(rows, None, 99)["test"].blocks.numbers()), X[50:])
