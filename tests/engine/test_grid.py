import pytest

from sae_jax import UsageError
from sae_jax.engine import grid
from sae_jax.engine.cluster import JobSlice
from sae_jax.engine.placement import layout_for
from sae_jax.studies.classify.settings import ClassifySettings


def points(*scans, draws=None):
    return grid.points(grid.axes_of(ClassifySettings, grid.split_scans(scans)), draws)


@pytest.mark.parametrize(
    ("scan", "values"),
    [
        ("layers=100,1000:1000,100", [(100,), (1000, 1000)]),
        ("l2=log(1e-4,1e-2,3)", [1e-4, 1e-3, 1e-2]),
        ("dropout=lin(0,0.3,4)", [0, 0.1, 0.2, 0.3]),
        ("layers=log(25,100,3)", [(25,), (50,), (100,)]),
        ("seed=range(3)", [0, 1, 2]),
        ("epochs=range(2,4)", [2, 3]),
    ],
)
def test_values(scan, values):
    assert [value for point in points(scan) for value in point.values()] == values


def test_random_search_extends_and_crosses_seeds():
    scans = "l2=log(1e-6,1)", "method=mlp,stacked", "seed=0,1"
    few, many = points(*scans, draws=5), points(*scans, draws=200)
    assert (len(few), few) == (10, many[:10])
    assert 0.4 < sum(point["l2"] < 1e-3 for point in many) / 400 < 0.6
    assert {point["method"] for point in many} == {"mlp", "stacked"}


@pytest.mark.parametrize(
    ("scans", "message"),
    [
        (["droput=1"], "Did you mean dropout"),
        (["l2="], "no values"),
        (["l2=1", "l2=2"], "twice"),
        (["l2=log(0,1,3)"], "above 0"),
        (["method=lin(0,1,3)"], "numeric"),
        (["l2=lin(0,1)"], "needs a count"),
        (["dropout=lin(0,1,3)"], "below 1"),
        (["seed=range(1e12)"], "limit is 100,000"),
        (["seed=range(1000)", "l2=lin(0,1,1000)"], "1,000,000 trials"),
    ],
)
def test_refusals(scans, message):
    with pytest.raises(UsageError, match=message):
        points(*scans)


@pytest.mark.parametrize("count", [1, 3, 12])
def test_slices_cover_every_trial_once(count):
    assert [i for index in range(count) for i in JobSlice(index, count).of(range(10))] == [
        *range(10)
    ]


def test_chunks_are_even():
    assert [layout_for(trials, 64).lanes for trials in (1, 64, 65, 1000)] == [1, 64, 33, 63]
