"""No split or fold divides a group, a row and its copy, or a run of like neighbours."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sae_jax.data import UNLABELLED, Source, from_arrays, load_labelled, load_paired
from sae_jax.errors import UsageError


def load(x, y, test_folds=None, **more):
    return load_labelled(Source({"x": x, "y": y, **more}), validation=True, test_folds=test_folds)


def assert_kept_together(data, keys):
    for part in data.folds or [data]:
        for values in ([keys[s.ids - 1] for s in splits(part)], [s.groups for s in splits(part)]):
            assert all(map(len, values))
            assert sum(len(set(v)) for v in values) == len(set(np.concatenate(values)))


def splits(data):
    return data.train, data.validation, data.test


def nearest_neighbour_accuracy(data):
    hits = []
    for part in data.folds or [data]:
        distances = ((part.test.x[:, None] - part.train.x) ** 2).sum(axis=2)
        hits += list(part.train.y[distances.argmin(axis=1)] == part.test.y)
    return np.mean(hits)


@pytest.mark.parametrize("count", [3, 20, 200])
@pytest.mark.parametrize("test_folds", [None, 1, 3])
def test_a_group_stays_in_one_split(rng, count, test_folds):
    groups = rng.integers(count, size=1000)
    data = load(rng.normal(size=(1000, 3)), rng.integers(2, size=1000), test_folds, groups=groups)
    assert_kept_together(data, groups)
    assert len(data.folds) == {None: {3: 3, 20: 5, 200: 0}[count], 1: 0, 3: 3}[test_folds]


def test_groups_of_one_class_each_are_stratified_and_training_rows_mixed(rng):
    groups = np.repeat(np.arange(100), 10)
    data = load(rng.normal(size=(1000, 3)), groups // 75, groups=groups)
    assert np.bincount(data.test.y).tolist() == [150, 50]
    assert np.bincount(data.train.y[:40]).tolist() == [30, 10]
    assert len(set(data.train.groups[:40])) > 25


def test_estimators_keep_groups_too(rng):
    x, names = rng.normal(size=(100, 2)), np.repeat(list("abcdefghij"), 10)
    data = from_arrays(x, x, paired=True, validation=True, groups=names)
    assert len(data.validation) == 20
    assert not set(names[data.train.ids - 1]) & set(names[data.validation.ids - 1])


def test_unlabelled_rows_of_a_held_out_group_do_not_train(rng):
    groups, y = np.repeat(np.arange(100), 10), np.tile([0, 1] * 4 + [np.nan] * 2, 100)
    data = load(rng.normal(size=(1000, 3)), y, groups=groups)
    assert_kept_together(data, groups)
    assert np.count_nonzero(data.train.y == UNLABELLED) == 2 * 64


@pytest.mark.parametrize("shuffled", [False, True])
def test_copies_stay_together(rng, shuffled):
    original = np.repeat(np.arange(200), 5)
    original = rng.permutation(original) if shuffled else original
    data = load(rng.normal(size=(200, 4))[original], rng.integers(2, size=200)[original])
    assert_kept_together(data, original)
    assert len(set(data.test.groups)) == 40


def test_groups_that_share_a_row_become_one(rng):
    x, groups = rng.normal(size=(600, 4)), np.repeat(np.arange(60), 10)
    x[599] = x[0]
    assert_kept_together(load(x, groups % 2, 5, groups=groups), groups % 59)


def test_rows_of_a_few_categories_repeat_by_chance_and_are_no_copies(rng):
    x = rng.integers(3, size=(1000, 3))
    data = load(x, x[:, 0])
    assert (len(data.test), len(set(data.test.groups)), data.folds) == (200, 200, ())


def test_a_series_cannot_be_scored_by_its_neighbours(rng):
    scores = []
    for _ in range(8):
        walk, blocks = rng.normal(size=(2000, 4)).cumsum(axis=0), rng.integers(2, size=40)
        data = load(walk, np.repeat(blocks, 50))
        assert len(set(data.train.groups)) <= 20
        scores.append(nearest_neighbour_accuracy(data))
    assert abs(np.mean(scores) - 0.5) < 0.1


def test_nor_can_a_series_whose_classes_last_longer_than_a_run(rng):
    scores = []
    for _ in range(20):
        walk, block = rng.normal(size=(1000, 4)).cumsum(axis=0), np.cumsum(rng.random(1000) < 0.015)
        scores.append(nearest_neighbour_accuracy(load(walk, rng.integers(2, size=1000)[block])))
    assert abs(np.mean(scores) - 0.5) < 0.08


def test_unnamed_subjects_are_found_by_their_runs(rng):
    subject = np.repeat(np.arange(100), rng.integers(20, 40, 100))
    x, y = (
        rng.normal(size=(100, 10))[subject] + rng.normal(0, 0.2, (len(subject), 10)) for _ in "xy"
    )
    assert_kept_together(load_paired(Source((x, y)), test_folds=None), subject)


def test_a_series_sorted_by_class_is_stratified_in_runs(rng):
    data = load(rng.normal(size=(6000, 4)).cumsum(axis=0), np.repeat(np.arange(30), 200))
    assert set(data.test.y) == set(data.validation.y) == set(range(30))
    assert len(set(data.test.groups)) < len(data.test) / 10


@pytest.mark.parametrize("sorted_by", ["nothing", "class", "noise"])
def test_independent_rows_are_each_a_unit(rng, sorted_by):
    x = rng.normal(size=(1000, 4))
    y = (x[:, 0] > 0).astype(int)
    order = np.argsort(
        {"nothing": x[:, 1] * 0, "class": y, "noise": x[:, 1]}[sorted_by], stable=True
    )
    assert len(set(load(x[order], y[order]).test.groups)) == 200


def test_folds_hold_each_row_out_once_with_their_own_schemas(rng):
    x, y = rng.normal(size=(41, 2)), np.append(np.arange(40) // 10, np.nan)
    x[0, 0] = np.nan
    data = load(x, y)
    assert [len(split) for split in splits(data)] == [41, 0, 0]
    assert sorted(np.concatenate([fold.test.ids for fold in data.folds])) == list(range(1, 41))
    assert len({d.description["fingerprint"] for d in (data, *data.folds)}) == 6
    for fold in data.folds:
        assert np.bincount(fold.test.y).tolist() == [2] * 4
        assert fold.classes == data.classes and 41 in fold.train.ids
        assert ("1 missing" in fold.schemas[0].names) == (1 in fold.train.ids)
        assert_array_equal(fold.test.x, fold.schemas[0].convert(x[fold.test.ids - 1]))
        assert_array_equal(
            fold.test.groups, data.train.groups[np.argsort(data.train.ids)][fold.test.ids - 1]
        )


def test_a_lone_example_trains_in_every_fold(rng):
    data = load(rng.normal(size=(41, 2)), np.arange(41) // 20)
    assert all(41 in fold.train.ids for fold in data.folds)
    assert any("never held out" in note for note in data.description["notes"])


def test_folds_that_cannot_be_made(rng):
    x, y = rng.normal(size=(20, 2)), np.arange(20) % 2
    assert not load(x, y, x_test=x + 1, y_test=y).folds
    with pytest.raises(UsageError, match="own test split"):
        load(x, y, 5, x_test=x + 1, y_test=y)
    with pytest.raises(UsageError, match="more than the 20 rows"):
        load(x, y, 21)
    with pytest.raises(UsageError, match="too few examples"):
        load(x, y, groups=y)


def test_a_given_test_split_that_leaks_is_kept_with_a_note(rng):
    x, y = rng.normal(size=(50, 4)), np.arange(50) % 2
    notes = load(x, y, x_test=x[:7], y_test=y[:7]).description["notes"]
    assert "7 given test rows repeat a training row or share its group." in notes
