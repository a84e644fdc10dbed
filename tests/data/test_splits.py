import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sae_jax.data import UNLABELLED, Source, from_arrays, load_labelled, load_paired
from sae_jax.errors import UsageError


def numbered(count, width=20):
    """Rows that can be recognised after a shuffle, and are unlike their neighbours."""
    return np.repeat(np.random.default_rng(0).permutation(count)[:, None] * 1.0, width, axis=1)


def splits(data):
    return data.train, data.validation, data.test


def test_digits_are_scikit_learns_stretched_to_bytes():
    from sklearn.datasets import load_digits

    data, original = load_labelled(Source(), validation=False), load_digits()
    x, y = map(
        np.concatenate, zip((data.train.x, data.train.y), (data.test.x, data.test.y), strict=True)
    )
    assert (x.dtype, x.shape, x.max(), y.dtype) == (np.uint8, (1797, 8, 8, 1), 255, np.int32)
    rows = np.column_stack([np.round(x.reshape(-1, 64) / 255 * 16), y])
    assert sorted(rows.tolist()) == sorted(np.c_[original.data, original.target].tolist())
    assert json.loads(json.dumps(data.description))["sizes"] == {
        "train": 1438,
        "validation": 0,
        "test": 359,
    }


def test_arrays_import_no_heavy_library():
    code = (
        "import sys; from sae_jax.data import *;"
        "from_arrays([[0], [1]], None, paired=False, validation=True);"
        "print({'jax', 'sklearn', 'PIL', 'tensorflow_datasets', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_prefix_of_a_sorted_file_is_balanced(npz):
    y = np.repeat([7, -3, 100], [300, 150, 50])
    data = load_labelled(Source(npz(x=numbered(500), y=y)), validation=True)
    assert data.classes == (-3, 7, 100)
    shares = np.array([0.3, 0.6, 0.1])
    counts = np.eye(3)[data.train.y].cumsum(axis=0)
    assert np.abs(counts - shares * np.arange(1, len(counts) + 1)[:, None]).max() <= 1
    assert set(data.train.y[:3]) == {0, 1, 2}
    assert np.bincount(data.test.y).tolist() == [30, 60, 10]
    assert np.bincount(data.validation.y).tolist() == [24, 48, 8]

    rows = np.concatenate([split.x for split in splits(data)]).astype(int)
    ids = np.concatenate([split.ids for split in splits(data)])
    assert sorted(ids) == list(range(1, 501))
    assert_array_equal(rows, numbered(500)[ids - 1])
    labels = np.concatenate([split.y for split in splits(data)])
    assert_array_equal(np.array(data.classes)[labels], y[ids - 1])


def test_options_leave_the_held_out_rows_and_the_fingerprint_alone(npz):
    arrays = {"x": numbered(100), "y": np.arange(100) % 2}
    whole = load_labelled(Source(npz(**arrays)), validation=True)
    small = load_labelled(Source(npz("moved.npz", **arrays)), validation=True, train_size=10)
    merged = load_labelled(Source(npz(**arrays)), validation=False)
    assert_array_equal(small.train.x, whole.train.x[:10])
    assert_array_equal(small.validation.x, whole.validation.x)
    assert_array_equal(merged.train.x, np.concatenate([whole.train.x, whole.validation.x]))
    assert_array_equal(merged.test.x, whole.test.x)
    assert small.description["sizes"] == {"train": 10, "validation": 16, "test": 20}
    assert len({d.description["fingerprint"] for d in (whole, small, merged)}) == 1

    arrays["x"][57, 3] += 1e-9
    changed = load_labelled(Source(npz(**arrays)), validation=True)
    assert changed.description["fingerprint"] != whole.description["fingerprint"]


def test_the_shuffle_never_changes(npz):
    data = load_paired(Source(npz(x=numbered(10), y=numbered(10))))
    assert [(split.ids - 1).tolist() for split in splits(data)] == [
        [2, 8, 4, 9, 1, 6, 7],
        [3],
        [0, 5],
    ]


def test_carved_splits_stop_at_ten_thousand(npz):
    path = npz(x=numbered(70_000, 1), y=np.arange(70_000) % 10)
    sizes = load_labelled(Source(path), validation=True).description["sizes"]
    assert sizes == {"train": 50_000, "validation": 10_000, "test": 10_000}


def test_unlabelled_rows_and_lone_examples_stay_in_training(npz):
    y = np.array(["a"] * 20 + [""] * 60 + ["b"] * 19 + ["rare"])
    data = load_labelled(Source(npz(x=numbered(100), y=y)), validation=True)
    assert data.classes == ("a", "b", "rare")
    assert np.count_nonzero(data.train.y == UNLABELLED) == 60
    assert 2 in data.train.y
    assert set(data.test.y) == set(data.validation.y) == {0, 1}
    assert 5 <= np.count_nonzero(data.train.y[:20] != UNLABELLED) <= 7


@pytest.mark.parametrize(
    ("y", "train_size", "message"),
    [
        (np.zeros(20, int), None, "one class"),
        (np.linspace(0, 1, 20), None, "continuous"),
        (np.ones((20, 3)), None, "one for each example"),
        (np.arange(20), None, "too few examples"),
        (np.arange(20) % 2, 14, "from 1 to 13"),
        (np.arange(20) % 2, 1, "fewer than two classes"),
    ],
)
def test_unusable_labels_and_sizes(npz, y, train_size, message):
    with pytest.raises(UsageError, match=message):
        load_labelled(Source(npz(x=numbered(20), y=y)), validation=True, train_size=train_size)


def test_a_class_only_in_the_test_split(npz):
    path = npz(x_train=numbered(20), y_train=["a", "b"] * 10, x_test=numbered(1), y_test=["c"])
    with pytest.raises(UsageError, match="'c' is held out"):
        load_labelled(Source(path), validation=True)


@pytest.mark.parametrize(("count", "held_out"), [(2, 0), (4, 0), (10, 2)])
@pytest.mark.parametrize("paired", [False, True])
def test_from_arrays_copes_with_few_rows_and_leaves_its_arguments(count, held_out, paired):
    x, y = numbered(count), np.arange(count, dtype=np.int32) % 2
    data = from_arrays(x, y, paired=paired, validation=True)
    assert [len(split.x) for split in splits(data)] == [count - held_out, held_out, 0]
    assert_array_equal((data.train.ids - 1) % 2, data.train.y.ravel())
    assert_array_equal(x, numbered(count))
    assert_array_equal(y, np.arange(count) % 2)


def test_from_arrays_checks_like_a_file():
    with pytest.raises(UsageError, match="row counts"):
        from_arrays(numbered(5), numbered(4), paired=True, validation=False)
    with pytest.raises(UsageError, match=r"second view.* infinity in example 1"):
        from_arrays(numbered(3), [0, np.inf, 1], paired=True, validation=False)
    with pytest.raises(UsageError, match="no labels"):
        from_arrays(numbered(3), [UNLABELLED] * 3, paired=False, validation=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "cifar"}, "no file, folder or set named cifar"),
        ({"image_size": (0,)}, "--image_size"),
        ({"decimal": "dot"}, "point or comma"),
        ({"label": "y"}, "not a table"),
        ({"data2": "digits"}, "takes one view, but 2 are given"),
    ],
)
def test_flags_that_cannot_apply(options, message):
    with pytest.raises(UsageError, match=message):
        load_labelled(Source(**options), validation=True)
