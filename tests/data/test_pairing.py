import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sae_jax.data import Source, load_paired
from sae_jax.errors import UsageError

ROWS = np.arange(50)
X = np.random.default_rng(0).normal(size=50).round(3)
SHUFFLED = np.random.default_rng(1).permutation(50)


@pytest.fixture
def pairs(csv):
    """Loads two tables, checks that each target is twice its input, and counts the pairs."""

    def load(left, right, **options):
        data = load_paired(Source(csv(name="a.csv", **left), csv(name="b.csv", **right), **options))
        for split in (data.train, data.validation, data.test):
            assert_array_equal(split.y, 2 * split.x)
        return sum(data.description["sizes"].values())

    return load


def without(values, row):
    return [value if i != row else "" for i, value in enumerate(values)]


@pytest.mark.parametrize("rows", [SHUFFLED, SHUFFLED[:40]])
def test_views_are_paired_by_id(pairs, rows):
    assert pairs({"id": ROWS, "a": X}, {"id": rows, "p": 2 * X[rows]}) == len(rows)


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("gap", [40, 49])
def test_an_empty_row_takes_its_partner_with_it(pairs, names, gap):
    assert (
        pairs(dict.fromkeys(names, without(X, 5)), dict.fromkeys(names, without(2 * X, gap))) == 48
    )


def test_empty_rows_that_only_space_one_view_are_ignored(pairs):
    spaced = [*X[:10], "", *X[10:]]
    assert pairs({"a": spaced, "b": spaced}, {"p": 2 * X, "q": 2 * X}) == 50


@pytest.mark.parametrize("ids", [ROWS + 1, ROWS + 100])
def test_ids_that_disagree_are_refused(pairs, ids):
    left, right = {"id": ROWS, "a": X}, {"id": ids, "p": 2 * X}
    with pytest.raises(UsageError, match="--ignore"):
        pairs(left, right)
    assert pairs(left, right, ignore=("id",)) == 50


def test_groups_in_another_order_are_refused(pairs):
    left = {"subject": ROWS // 5, "a": X}
    assert pairs(left, {"subject": ROWS // 5, "p": 2 * X}) == 50
    with pytest.raises(UsageError, match="not in one order"):
        pairs(left, {"subject": ROWS[::-1] // 5, "p": 2 * X[::-1]})


def test_a_target_is_never_filled_in_and_its_categories_are_one_hot(csv):
    kinds = without(np.where(X > 0, "up", "down"), 3)
    data = load_paired(Source(csv(a=X, kind=kinds), label="kind"))
    assert sum(data.description["sizes"].values()) == 49
    assert data.schemas[1].names == ["kind=down", "kind=up"]
    assert_array_equal(data.train.y[:, 1], data.train.x[:, 0] > 0)
    with pytest.raises(UsageError, match="Row 2 has no value"):
        data.schemas[1].convert(np.array(["up", None]))


def test_gaps_are_filled_alike_in_every_view_that_is_no_target(rng):
    x, y = rng.normal(size=(2, 60, 8))
    y[rng.random(y.shape) < 0.25] = np.nan
    first, second = (load_paired(Source(pair), has_target=False) for pair in ((x, y), (y, x)))
    assert sum(first.description["sizes"].values()) == 60
    assert_array_equal(first.test.x, second.test.y)
    assert_array_equal(first.test.y, second.test.x)


def test_views_go_by_their_names(csv):
    left, right = (
        csv(name="mrna.csv", id=ROWS, a=X),
        csv(name="b.csv", id=SHUFFLED, p=2 * X[SHUFFLED]),
    )
    views = load_paired(Source(views=[left, f"protein={right}"])).test.views
    assert_array_equal(views["protein"], 2 * views["mrna"])
    with pytest.raises(UsageError, match="Two views are named 'mrna'"):
        Source(views=[left, left])
    with pytest.raises(UsageError, match="takes two views, but 3"):
        load_paired(Source(views={"a": left, "b": right, "c": right}))


def test_folders_of_two_views_share_their_splits(tmp_path):
    for view, x in (("a", X[:, None]), ("b", 2 * X[:, None])):
        (tmp_path / view).mkdir()
        np.save(tmp_path / view / "train.npy", x[:43])
        np.save(tmp_path / view / "test.npy", x[43:])
    assert_array_equal(load_paired(Source(tmp_path / "a", tmp_path / "b")).test.y[:, 0], 2 * X[43:])


@pytest.mark.parametrize("spelt", ["{}{}", "{1}"])
def test_a_column_that_both_views_have_is_asked_about(csv, rng, spelt):
    files = [
        csv(
            name=f"{view}.csv",
            sample=[f"s{n % 25}" for n in range(100)],
            feature=[spelt.format(view, n // 25) for n in range(100)],
            value=rng.normal(size=100),
        )
        for view in "ab"
    ]
    with pytest.raises(UsageError, match=r"the same feature.*pivot"):
        load_paired(Source(*files))
    assert load_paired(Source(*files, ignore=["feature"])).schemas[1].names == ["value"]


def test_the_same_columns_in_both_views_get_a_hint_to_transpose(csv, rng):
    files = [csv(name=f"{v}.csv", **{f"s{j}": rng.normal(size=50) for j in range(9)}) for v in "ab"]
    assert any("--transpose" in note for note in load_paired(Source(*files)).description["notes"])


def test_a_label_beside_a_second_view_is_refused_where_it_could_be_the_target(csv):
    source = Source(csv(name="a.csv", a=X, b=X**2), csv(name="b.csv", p=X + 1), label="b")
    with pytest.raises(UsageError, match="both say what to predict"):
        load_paired(source)
    assert load_paired(source, has_target=False).schemas[0].names == ["a"]


def test_a_frame_with_a_text_index_gives_its_label_as_a_target():
    frame = pd.DataFrame({"a": X, "b": 2 * X}, [f"s{n}" for n in ROWS])
    test = load_paired(Source(frame, label="b")).test
    assert_array_equal(test.y, 2 * test.x)
