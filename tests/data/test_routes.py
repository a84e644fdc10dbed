"""The same rows mean the same by every route: an array, a table, shards or a Python object."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sae_jax
from sae_jax.data import Source, load_unlabelled


def make(kind, seed, count):
    """Rows that text holds exactly, and their groups if they have any."""
    rng = np.random.default_rng(seed)
    x, groups = rng.normal(size=(count, 12)), None
    if kind == "copies":
        x = x[rng.integers(count // 5, size=count)]
    elif kind == "groups":
        groups = rng.integers(count // 8, size=count)
        x = x[groups] + 0.2 * x
    elif kind == "series":
        x = x.cumsum(axis=0)
    elif kind == "padding and huge rows":
        x[::7], x[3::40] = 0, x[3::40] + 200
    return (x * 64).round().astype("f4") / 64, groups


def routes(folder, x, groups, shards):
    named = {} if groups is None else {"groups": groups}
    frame = pd.DataFrame(x.astype(float)).add_prefix("v").assign(**named)
    vectors = pd.DataFrame({"embedding": list(x), **named})
    np.savez(folder / "one.npz", x=x, **named)
    frame.to_csv(folder / "table.csv", index=False)
    for kind in ("npz", "parquet"):
        (folder / kind).mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(x)), shards)):
        np.savez(folder / f"npz/{number}.npz", x=x[rows], **{n: g[rows] for n, g in named.items()})
        vectors.iloc[rows].to_parquet(folder / f"parquet/{number}.parquet", index=False)
    files = [folder / name for name in ("one.npz", "table.csv", "npz", "parquet")]
    return [{"x": x, **named}, frame, vectors, *files]


def each_way(data, work):
    """Once with the rows read now, and once with them read later."""
    for most in (10**9, 0):
        with mock.patch("sae_jax.data.readers.parts.MOST_LOADED_VALUES", most):
            yield from map(work, data)


KINDS = ["plain", "copies", "groups", "series", "padding and huge rows"]


@pytest.mark.parametrize("kind", KINDS)
@given(seed=st.integers(0, 2**16), count=st.integers(200, 700), shards=st.integers(1, 7))
def test_the_splits_are_the_same(kind, seed, count, shards):
    def splits(data):
        data = load_unlabelled(Source(data), validation=True)
        return [(s.x.tolist(), s.groups.tolist()) for s in (data.train, data.validation, data.test)]

    with tempfile.TemporaryDirectory() as folder:
        first, *others = each_way(routes(Path(folder), *make(kind, seed, count), shards), splits)
    assert all(other == first for other in others)
    train, _, test = ({tuple(row) for row in rows} for rows, _ in first)
    assert not train & test


@pytest.mark.parametrize("kind", ["copies", "groups", "padding and huge rows"])
def test_the_score_is_the_same(kind, tmp_path):
    """Every route gives the same rows, so only those that hand them over differently are run."""

    def score(data):
        settings = {"hidden": 24, "active": 2, "iterations": 40, "batch_size": 32}
        out = tempfile.mkdtemp(dir=tmp_path)
        run = sae_jax.run("learn", data, out=out, baseline=False, report=False, **settings)
        return run.results[0]["test_fvu"]

    arrays, float64_table, *_, shards = routes(tmp_path, *make(kind, 0, 600), 3)
    first, *others = each_way([arrays, float64_table, shards], score)
    assert others == pytest.approx([first] * 5, rel=1e-4)
    assert first > 0.3
