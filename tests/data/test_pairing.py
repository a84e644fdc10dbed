import numpy as np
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
