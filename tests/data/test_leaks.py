"""No split or fold divides a group, a row and its copy, or a run of like neighbours."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sae_jax.data import (
    UNLABELLED,
    Source,
    from_arrays,
    load_labelled,
    load_paired,
    load_unlabelled,
)
from sae_jax.data.splitter import SplitConfig, Splitter, split_rows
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


def customers(rng, count, name):
    """Six visits each, with a label that only the customer decides."""
    who = rng.permutation(np.repeat(np.arange(count), 6))
    x = rng.normal(size=(count, 6))[who] + 0.1 * rng.normal(size=(len(who), 6))
    return (
        pd.DataFrame(x)
        .add_prefix("v")
        .assign(**{name: 1000 + who, "label": rng.choice(["a", "b"], count)[who]})
    )


@pytest.mark.parametrize("name", ["customer_id", "Kunde", "x7"])
@pytest.mark.parametrize("spelt", [int, "c{}".format])
@pytest.mark.parametrize("count", [14, 150])
def test_an_id_that_repeats_is_a_group_whatever_it_is_called(rng, name, spelt, count):
    frame = customers(rng, count, name)
    frame[name] = frame[name].map(spelt)
    data = load_labelled(Source(frame), validation=True, test_folds=None)
    assert data.schemas[0].names == [f"v{j}" for j in range(6)]
    assert_kept_together(data, frame[name].to_numpy())


@pytest.mark.parametrize("name", ["patient_id", "who"])
def test_so_is_one_beside_vectors_and_with_no_label(rng, name):
    frame = customers(rng, 150, name)
    vectors = pd.DataFrame({name: frame[name], "embedding": list(frame.iloc[:, :6].to_numpy())})
    assert_kept_together(load_unlabelled(Source(vectors), validation=True), frame[name].to_numpy())


def test_an_id_that_counts_each_customers_visits_is_no_group(rng):
    customer = np.arange(200).repeat(visits := rng.integers(2, 30, 200))
    frame = pd.DataFrame(
        rng.normal(size=(200, 5))[customer] + rng.normal(0, 0.1, (len(customer), 5))
    )
    frame["id"] = np.concatenate([*map(np.arange, visits)])
    frame["label"] = rng.integers(2, size=200)[customer]
    data = load_labelled(Source(frame), validation=True)
    assert data.train.x.shape[1] == 5
    assert nearest_neighbour_accuracy(data) < 0.7


def test_a_measurement_that_decides_the_label_stays_a_feature(rng):
    age = rng.integers(18, 90, 900)
    frame = pd.DataFrame(age[:, None] + rng.normal(size=(900, 5))).add_prefix("v")
    data = load_labelled(Source(frame.assign(age=age, label=age > 50)), validation=True)
    assert "age" in data.schemas[0].names
    assert len(set(data.test.groups)) == len(data.test)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("serial", [np.r_[101:401, 1001:1301], 10 * np.arange(600)])
def test_a_serial_number_that_predicts_the_label_is_asked_about(rng, serial, shuffled, first):
    frame = pd.DataFrame({"a": rng.normal(size=600), "label": np.repeat(["x", "y"], 300)})
    frame.insert(1 - first, "S.No.", serial)
    frame = frame.sample(frac=1, random_state=0, ignore_index=True) if shuffled else frame
    with pytest.raises(UsageError, match=r"include=S\.No\."):
        load_labelled(Source(frame), validation=False)
    for answer, names in (({"id": "S.No."}, {"a"}), ({"include": ["S.No."]}, {"a", "S.No."})):
        assert (
            set(load_labelled(Source(frame, **answer), validation=False).schemas[0].names) == names
        )


def test_a_serial_number_does_not_hide_copies(rng):
    original = rng.permutation(np.repeat(np.arange(200), 3))
    frame = pd.DataFrame(rng.normal(size=(200, 3))[original]).add_prefix("v")
    frame = frame.assign(n=5000 + np.arange(600), label=original % 2)
    with pytest.raises(UsageError, match="serial number"):
        load_labelled(Source(frame), validation=True)


@pytest.mark.parametrize("vocabulary", [3, 60, 5000])
def test_tokens_that_are_equal_by_nature_do_not_join_their_sequences(rng, vocabulary):
    tokens = rng.zipf(1.5, (200, 16)) % vocabulary
    tokens[:, 0], tokens[150:] = 0, tokens[0]
    x = rng.normal(size=(vocabulary, 70))[tokens]
    groups = load_unlabelled(Source(x), validation=True).train.samples.groups[::16]
    if vocabulary > 3:  # With three tokens, every row is in every split whatever is done.
        assert len(set(groups[150:]) | {groups[0]}) == 1
    assert len(set(groups)) > 100
    assert np.bincount(groups[1:150]).max() <= 10


def test_copies_in_either_view_stay_together_unless_it_is_a_target(rng):
    original = rng.permutation(np.repeat(np.arange(200), 4))
    x, y = rng.normal(size=(800, 3)), rng.normal(size=(200, 3))[original]
    for pair in ((x, y), (y, x)):
        assert_kept_together(load_paired(Source(pair), has_target=False), original)


def test_long_groups_take_no_more_rows_than_a_score_needs():
    groups = np.repeat(np.arange(5000, dtype=np.int32), 100)
    splitter = Splitter(0 * groups, groups, width=1024)
    (train, validation, test), _ = split_rows(splitter, 0 * groups, SplitConfig(True), [])
    assert len(validation) == len(test) == 16_400
    assert not set(groups[train]) & set(groups[np.r_[validation, test]])
