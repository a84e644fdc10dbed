"""Every kind of shard gives back the rows that its own library wrote."""

import json
import os
import re
import time

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

from sae_jax.data import Source, load_labelled, load_unlabelled, read_inputs, readers, screening
from sae_jax.data.lazy import LazyArray
from sae_jax.errors import UsageError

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
    "columns.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "stored.npz": lambda path, x: np.savez(path, labels=np.arange(len(x)), x=x),
    "packed.npz": lambda path, x: np.savez_compressed(path, embeddings=x),
    "a.safetensors": lambda path, x: safetensors.numpy.save_file({"a": np.arange(3), "b": x}, path),
    "a.parquet": lambda path, x: pq.write_table(pa.table({"v": lists(x)}), path, row_group_size=7),
    "stream.arrow": write_stream,
    "packed.feather": lambda path, x: pyarrow.feather.write_feather(
        pa.table({"v": lists(x)}), path, compression="zstd"
    ),
}


@pytest.fixture(params=["now", "later"], autouse=True)
def when(request, monkeypatch):
    if request.param == "later":
        monkeypatch.setattr("sae_jax.data.readers.parts.MOST_LOADED_VALUES", 0)
    return request.param


def load(data, **options):
    return load_unlabelled(Source(data, **options), validation=True)


def save(folder, **shards):
    for name, x in shards.items():
        (path := folder / f"{name}.npy").parent.mkdir(parents=True, exist_ok=True)
        np.save(path, x)


def in_order(data):
    splits = data.train, data.validation, data.test
    order = np.argsort(np.concatenate([split.numbers for split in splits]))
    return [
        np.concatenate([getattr(s, name) for s in splits])[order] for name in ("x", "ids", "groups")
    ]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(30, 5), (10, 3, 5)])
def test_any_rows_come_back_in_any_order(tmp_path, when, name, dtype, shape):
    if dtype is ml_dtypes.bfloat16 and name.endswith(("parquet", "arrow", "feather")):
        dtype = np.float64  # Arrow has no bfloat16.
    x = X.astype(dtype)
    for number, half in enumerate(np.split(x, 2)):
        WRITERS[name](tmp_path / f"{number}{name}", half.reshape(shape))
    numbers = np.r_[np.random.default_rng(1).integers(60, size=40), 25:35]
    rows = read_inputs(str(tmp_path)).x
    assert (rows.shape, isinstance(rows, LazyArray)) == ((60, 5), when == "later")
    np.testing.assert_array_equal(np.asarray(rows[numbers], float), x[numbers].astype(float))


def test_the_fingerprint_follows_the_values_and_not_the_format(tmp_path):
    prints = []
    for name, x in (("plain.npy", X), ("a.parquet", X), ("stream.arrow", X + np.eye(60, 5, -57))):
        WRITERS[name](tmp_path / name, x.astype(np.float32))
        prints.append(load(tmp_path / name).description["fingerprint"])
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("fault", ["cut", "nan", "width", "junk", "empty"])
def test_a_bad_shard_is_named(tmp_path, name, fault):
    WRITERS[name](tmp_path / f"0{name}", X)
    bad, x = tmp_path / f"1{name}", X[:, :4].copy() if fault == "width" else X.copy()
    x[41, 2] = np.nan if fault == "nan" else 0
    WRITERS[name](bad, x)
    content = {"cut": bad.read_bytes()[:-200], "junk": b"not a shard at all", "empty": b""}
    bad.write_bytes(content.get(fault, bad.read_bytes()))
    with pytest.raises(UsageError, match=re.escape(str(bad)) + (".*example 41" * (fault == "nan"))):
        load(tmp_path)


def test_a_flipped_bit_in_an_npz_is_noticed(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.tile(X, (50, 1)))
    content = bytearray(path.read_bytes())
    content[30_000] ^= 1
    path.write_bytes(content)
    with pytest.raises(UsageError, match="CRC"):
        load(path)


@pytest.mark.parametrize("when", ["later"], indirect=True)
def test_a_shard_that_changes_during_a_run_is_named(tmp_path):
    save(tmp_path, a=X)
    data = load(tmp_path)
    save(tmp_path, a=X[1:])
    with pytest.raises(UsageError, match=r"a\.npy: it has changed"):
        assert data.test.x is not None


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": lists(X), "b": lists(X)}, "a, b; name one with --columns"),
        ({"a": [[1.0, 2.0], [3.0]]}, "differ in length"),
        ({"a": [[1.0, None], [1.0, 2.0]]}, "a NaN in example 0"),
        ({"a": [[1, 2], [3, 4]]}, "no columns to learn from"),
        ({"a": ["[0.1 0.2 0.3 ... 0.4]"] * 2}, "shortened"),
        ({"box": lists(X[:, :2].copy())} | {f"c{j}": X[:, 0] for j in range(9)}, "--ignore=box"),
    ],
)
def test_a_table_that_is_not_one_matrix_is_refused(tmp_path, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    with pytest.raises(UsageError, match=message):
        load(tmp_path)


def test_rows_are_named_by_id_or_by_place_and_shown_by_their_text(tmp_path):
    columns = {"v": lists(X), "text": [f"cat {n}" for n in range(60)], "key": np.arange(60) + 7}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert np.asarray(load(tmp_path).train.samples.captions)[1] == "cat 1"
    assert in_order(load(tmp_path, id="key"))[1][1] == "8"
    np.save(tmp_path / "b.npy", X.reshape(20, 3, 5) + 1)
    assert in_order(load(tmp_path / "b.npy"))[1][7] == "[2][1]"
    (tmp_path / "a.parquet").unlink()
    assert in_order(load(tmp_path))[1][7] == "b.npy[2][1]"


@pytest.mark.parametrize("name", ["groups", "sequence", "ids", "patient_id"])
def test_a_group_stays_in_one_split_across_shards(tmp_path, name):
    groups = np.random.default_rng(0).integers(20, size=(2, 60))
    for number, part in enumerate(groups):
        np.savez(tmp_path / f"{number}.npz", x=X + number, **{name: part})
    data = load(tmp_path)
    found = [set(groups.ravel()[s.numbers]) for s in (data.train, data.validation, data.test)]
    assert sum(map(len, found)) == len(np.unique(groups))


def test_given_splits_of_an_npz_are_kept_and_its_other_arrays_named(tmp_path):
    named = {"x_train": X[:40], "x_valid": X[40:50], "x_test": X[50:]}
    np.savez(tmp_path / "a.npz", **named, **{f"y{key[1:]}": x[:, 0] for key, x in named.items()})
    data = load(tmp_path)
    np.testing.assert_array_equal(np.r_[data.validation.x, data.test.x], X[40:])
    assert "These arrays are left out: y." in data.description["notes"]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/0", "test/0"),
        ("Training/0", "Testing/0"),
        ("wiki/train/0", "code/test/0"),
        ("train-00000-of-00001", "test-00000-of-00001"),
        ("acts", "acts_test"),
        ("split=train/0", "split=test/0"),
        ("training_data/a/0", "training_data/held_out/0"),
        ("latest/contest", "TestSet/0"),
        ("x_train", "X_test"),
    ],
)
def test_splits_that_names_mark_are_kept(tmp_path, train, test):
    save(tmp_path, **{train: X[:50], test: X[50:]})
    np.testing.assert_array_equal(load(tmp_path).test.x, X[50:])


def test_a_linked_test_folder_is_read_and_a_broken_link_refused(tmp_path):
    save(tmp_path, **{"set/train/0": X[:50], "disk/0": X[50:]})
    (tmp_path / "set/test").symlink_to("../disk")
    np.testing.assert_array_equal(load(tmp_path / "set").test.x, X[50:])
    (tmp_path / "disk").rename(tmp_path / "gone")
    with pytest.raises(UsageError, match="link to nothing"):
        load(tmp_path / "set")


def test_held_out_shards_alone_cannot_train_but_can_be_applied(tmp_path):
    save(tmp_path, **{"val/0": X[:50], "test/0": X[50:]})
    with pytest.raises(UsageError, match="nothing is left to train on"):
        load(tmp_path)
    assert len(read_inputs(str(tmp_path)).x) == 60


def test_a_datasets_folder_is_the_files_that_its_state_lists(tmp_path):
    for name in ("data-00000-of-00001.arrow", "cache-0123.arrow"):
        write_stream(tmp_path / name, X)
    listed = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    (tmp_path / "state.json").write_text(json.dumps(listed))
    np.testing.assert_array_equal(in_order(load(tmp_path))[0], X)


def test_a_limited_training_set_is_a_fair_sample_of_sorted_shards(tmp_path, rng):
    save(tmp_path, **{name: rng.normal(size=(2000, 5)) + k for k, name in enumerate("abcd")})
    sources = [name[0] for name in load(tmp_path).train[:400].ids]
    assert all(60 < sources.count(name) < 140 for name in "abcd")


@pytest.mark.parametrize("form", ["tensor", "ragged"])
def test_sequences_in_arrow_keep_their_tokens_together(tmp_path, form):
    lengths = np.full(20, 3) if form == "tensor" else np.tile([1, 5, 0, 6], 5)
    column = pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], lists(X))
    if form == "tensor":
        column = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(20, 3, 5))
    pyarrow.feather.write_feather(pa.table({"acts": column}), tmp_path / "a.arrow", "uncompressed")
    x, _, groups = in_order(load(tmp_path))
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(np.diff(groups) != 0, np.diff(np.arange(20).repeat(lengths)) > 0)


def test_a_square_array_is_images_only_if_neighbouring_values_are_alike(rng, digits):
    assert load(rng.normal(size=(40, 16, 16))).schemas[0].shape == (16,)
    assert load(digits[0] / 255).schemas[0].shape == (8, 8, 1)


def test_every_study_reads_shards(tmp_path):
    for number, rows in enumerate(np.split(np.arange(60), 2)):
        table = pa.table({"v": lists(X[rows]), "label": np.where(X[rows, 0] > 0, "up", "down")})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    data = load_labelled(Source(tmp_path), validation=False)
    np.testing.assert_array_equal(data.test.y, data.test.x[:, 0] > 0)


def test_unchanged_shards_are_not_screened_again_and_a_changed_one_is(tmp_path, monkeypatch, when):
    monkeypatch.setattr(screening, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(screening, "_SETTLED_SECONDS", -1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    screened, screen = [], readers.scan_rows
    monkeypatch.setattr(readers, "scan_rows", lambda *a, **k: screened.append(1) or screen(*a, **k))
    (folder := tmp_path / "shards").mkdir()
    np.savez(folder / "a.npz", first=X, second=X[::-1] + 1)

    def fingerprint(column="first"):
        return load(folder, columns=[column]).description["fingerprint"]

    first, before = fingerprint(), (folder / "a.npz").stat()
    assert fingerprint() == first
    assert len(screened) == (1 if when == "later" else 2)
    assert fingerprint("second") != first
    again = load(folder, columns=["first"])
    with monkeypatch.context() as patch:
        patch.setattr(screening, "MIN_CACHED_BYTES", np.inf)
        anew = load(folder, columns=["first"])
    assert again.description == anew.description
    for name in ("train", "validation", "test"):
        np.testing.assert_array_equal(getattr(again, name).x, getattr(anew, name).x)
    for entry in tmp_path.glob("cache/**/*.npz"):
        entry.write_bytes(entry.read_bytes()[:50])
    assert fingerprint() == first
    time.sleep(0.02)  # A file's times move in ticks.
    np.savez(folder / "a.npz", first=2 * X, second=X)
    os.utime(folder / "a.npz", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint() != first
