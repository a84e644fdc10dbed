"""`learn` with a target, and with several views, on rows that mix planted directions."""

import csv
import json

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import sae_jax
from experiments.learn import crosscoders
from sae_jax import UsageError
from sae_jax.data import Source
from sae_jax.data.lazy import LazyArray
from sae_jax.data.readers import parts
from sae_jax.models.learners.topk_ae import TopKAutoencoder
from sae_jax.studies.learn import sharing
from sae_jax.studies.learn.coder import SHARED_UNIT, Coder, CoderWeights, learner_of
from sae_jax.studies.learn.settings import LearnSettings
from sae_jax.studies.learn.study import STUDY
from sae_jax.studies.learn.tiling import Tiling

_rng = np.random.default_rng(0)
X = np.float32(3 * _rng.normal(size=(6000, 12)) + 40)
_Z = (X - 40) / 3
Y = np.maximum(_Z @ _rng.normal(size=(12, 8)) - 3, 0) @ _rng.normal(size=(8, 5))
Y = np.float32(50 * (Y + 0.5 * _Z @ _rng.normal(size=(12, 5))) - 200)
SMALL = {"hidden": 32, "active": 4, "batch_size": 128, "iterations": 400}
KIND = crosscoders.Kind((24, 40), 28, 10, 12_000, 3, 0.2, 0.01)
PLANTED, OWNERS, VIEWS = crosscoders.generate(KIND)
CROSS = {"hidden": 48, "active": 3, "batch_size": 256, "iterations": 800}


def fvu(truth, predicted):
    return 1 - r2_score(truth, predicted, multioutput="variance_weighted")


def held_out(run, trial="best"):
    return np.load(run.folder / f"models/{trial}/predictions.npz")["ids"] - 1


@pytest.fixture(scope="module")
def transcoder(tmp_path_factory):
    return sae_jax.run("learn", X, data2=Y, out=tmp_path_factory.mktemp("run"), **SMALL)


@pytest.fixture(scope="module")
def crosscoder(tmp_path_factory):
    # In other units, a view must count the same.
    views = {"a": VIEWS["a"], "b": 1000 * VIEWS["b"] + 7}
    return sae_jax.run("learn", views=views, out=tmp_path_factory.mktemp("run"), **CROSS), views


def test_a_transcoders_fvu_is_its_targets_and_beats_ridge(transcoder):
    rows, (result,) = held_out(transcoder), transcoder.results
    assert result["test_fvu"] == pytest.approx(
        fvu(Y[rows], transcoder.model.predict(X[rows])), 1e-3
    )
    others = np.setdiff1d(np.arange(len(X)), rows)
    linear = fvu(Y[rows], LinearRegression().fit(X[others], Y[others]).predict(X[rows]))
    ridge = sae_jax.load(transcoder.folder / "models/baseline")
    assert fvu(Y[rows], ridge.predict(X[rows])) == pytest.approx(linear, rel=0.01)
    assert result["test_fvu"] < linear / 10
    assert "beats the baseline (ridge)" in str(transcoder)
    np.testing.assert_allclose(np.linalg.norm(transcoder.model.dictionary, axis=1), 1, rtol=1e-4)


def test_the_skip_path_is_linear(transcoder):
    rest = transcoder.model.predict(X) - transcoder.model.features(X) @ transcoder.model.dictionary
    assert rest.std() > 10
    assert fvu(rest, LinearRegression().fit(X, rest).predict(X)) < 1e-6


def test_an_npz_and_shards_that_are_read_later_give_the_same_transcoder(
    study, transcoder, save, execute, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "MOST_LOADED_VALUES", 1000)
    path = save("pairs", x=X, y=Y)
    assert all(
        isinstance(x, LazyArray) for x in STUDY.load(Source(path), None).train.views.values()
    )
    run = study("learn", path, **SMALL)
    np.testing.assert_array_equal(run.model.predict(X), transcoder.model.predict(X))
    assert execute(f"apply {run.folder} {path} {tmp_path}/out.csv") == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").iloc[:, 1:], run.model.predict(X))
    assert not STUDY.load(Source(path, columns=["x"]), None).has_target
    assert not STUDY.load(Source(save("labelled", x=X, y=np.arange(len(X)) % 2)), None).has_target


@pytest.mark.parametrize(
    ("given", "architecture"),
    [
        ({}, "topk_skip_transcoder"),
        ({"learner": "batch_topk_ae", "skip": False}, "jumprelu_transcoder"),
        pytest.param(
            {"learner": "jumprelu_ae"}, "jumprelu_skip_transcoder", marks=pytest.mark.slow
        ),
        pytest.param({"learner": "l1_ae"}, "skip_transcoder", marks=pytest.mark.slow),
    ],
)
def test_an_export_follows_saelenss_equations_and_opens_again(
    study, transcoder, tmp_path, given, architecture
):
    run = study("learn", X, data2=Y, **SMALL, **given) if given else transcoder
    assert run.results[0]["test_fvu"] < 0.15
    if "skip" not in architecture:  # The code alone predicts.
        rest = run.model.predict(X) - run.model.features(X) @ run.model.dictionary
        assert np.ptp(rest, axis=0).max() < 0.01
    run.model.export(out := tmp_path / "exported")
    config = json.loads((out / "cfg.json").read_text())
    w = safetensors.numpy.load_file(out / "sae_weights.safetensors")
    expected = {"architecture": architecture, "d_in": 12, "d_out": 5, "apply_b_dec_to_input": False}
    assert expected.items() <= config.items()
    z = X[:200] @ w["W_enc"] + w["b_enc"]
    is_kept = z >= np.sort(z)[:, -4, None] if "k" in config else z > w.get("threshold", 0)
    codes = np.maximum(z, 0) * is_kept
    outputs = codes @ w["W_dec"] + w["b_dec"] + X[:200] @ w.get("W_skip", np.zeros((5, 12))).T
    for model in (run.model, sae_jax.load(out)):
        np.testing.assert_allclose(model.features(X[:200]), codes, atol=0.02)
        np.testing.assert_allclose(model.predict(X[:200]), outputs, atol=0.05)


def test_circuit_tracer_gets_no_topk_transcoder(transcoder):
    model, origin = transcoder.model, {"hook": "h.1.mlp:input", "target": "h.1.mlp"}
    with pytest.raises(UsageError, match="would read a TopK"):
        STUDY.export(model.settings, model.predictor, origin, "circuit-tracer")


@pytest.mark.slow
def test_a_transcoder_starts_from_another_in_other_units(study, transcoder):
    x, y = X[:3000] + 1, 2 * Y[:3000]
    again = study("learn", x, data2=y, init=transcoder.folder, iterations=0).model
    np.testing.assert_allclose(again.predict(x), transcoder.model.predict(x), atol=0.05)
    steps = {"init": transcoder.folder, "iterations": 5, "batch_size": 128}
    longer = study("learn", X, data2=Y, out="longer", **steps)
    assert longer.results[0]["test_fvu"] < 2 * transcoder.results[0]["test_fvu"]
    with pytest.raises(UsageError, match="rows of 12 with targets of 5, and these are rows of 12"):
        study("learn", X, init=transcoder.folder, out="other")


class Plain(sae_jax.Learner):
    pass


class Own(TopKAutoencoder):
    def init(self, key, x):
        return super().init(key, x)


class RebuildsOnly(sae_jax.Learner):
    def loss(self, params, key, x):
        return {"error": ((self.decode(params, self.encode(params, x)) - x) ** 2).mean()}


@pytest.mark.slow
def test_a_users_learner_transcodes_and_crosscodes(study):
    for kind in (Plain, Own):
        run = study("learn", X, data2=Y, learner=kind, out=kind.__name__, **SMALL)
        assert run.results[0]["test_fvu"] < 0.2
    (row,) = study("learn", views=VIEWS, learner=RebuildsOnly, **CROSS).results
    assert max(row["test_fvu_a"], row["test_fvu_b"]) < 0.3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data2": Y[:-1]}, "row counts must match"),
        ({"data2": Y, "tied": True}, "cannot predict a target"),
        ({"data2": Y, "learner": RebuildsOnly}, "cannot predict a target"),
        ({"data2": Y, "learner": "pca"}, "cannot predict a target"),
        ({"skip": True}, "is for a transcoder"),
        ({"learner": "ridge"}, "is for a transcoder"),
        ({"data": "digits", "views": {"a": X, "b": Y[1:]}}, "row counts must match"),
        (
            {"data": X.reshape(600, 10, 12), "data2": Y.reshape(300, 20, 5)},
            "do not line up",
        ),
        ({"data": np.zeros((50, 4, 4, 1), "u1"), "data2": Y[:50]}, "not images"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        sae_jax.run("learn", out=tmp_path / "run", **{"data": X} | given)
    assert not (tmp_path / "run").exists()


def test_a_crosscoder_reports_each_views_fvu(crosscoder):
    run, views = crosscoder
    test, (row,) = {name: x[held_out(run)] for name, x in views.items()}, run.results
    rebuilt = run.model.predict(dict(reversed(test.items())))
    each = [fvu(test[name], rebuilt[name]) for name in "ab"]
    assert [row["test_fvu_a"], row["test_fvu_b"]] == pytest.approx(each, rel=1e-3)
    assert row["test_fvu"] == pytest.approx(np.mean(each), rel=1e-3)
    assert row["val_fvu"] == pytest.approx(row["test_fvu"], rel=0.3)
    assert max(each) < 0.2
    np.testing.assert_allclose(jax.jit(run.model.encode)(test), run.model.features(test), atol=1e-2)
    for wrong in (test["a"], {"a": test["a"]}, test | {"c": test["a"]}):
        with pytest.raises(UsageError, match="takes the views a, b"):
            run.model.features(wrong)
    with pytest.raises(UsageError, match="numbers of rows"):
        run.model.features(test | {"a": test["a"][1:]})


def test_planted_units_are_found_and_rightly_marked(crosscoder):
    run, _ = crosscoder
    with (run.folder / "units.csv").open(encoding="utf-8-sig") as file:
        units = sorted(csv.DictReader(file), key=lambda row: int(row["unit"]))
    found = run.model.dictionary / np.repeat([1, 1000], KIND.widths)
    found /= np.linalg.norm(found, axis=1, keepdims=True)
    cosines = PLANTED @ found.T / np.linalg.norm(PLANTED, axis=1, keepdims=True)
    marks = np.array([units[n]["only_in"] for n in cosines.argmax(axis=1)])
    for owner in ("", "a", "b"):
        assert np.mean(((marks == OWNERS) & (cosines.max(axis=1) > 0.9))[owner == OWNERS]) >= 0.9
    assert all(float(row["norm_a"]) < 0.3 for row in units if row["only_in"] == "b")
    assert (run.folder / "figures/latent_scaling.png").exists()


@pytest.mark.slow
def test_two_copies_of_a_view_share_every_unit(study):
    (row,) = study("learn", views={"a": VIEWS["a"], "b": VIEWS["a"]}, **CROSS).results
    assert (row["units_only_in_a"], row["units_only_in_b"]) == (0, 0)
    assert row["shared_units"] > 35


@pytest.mark.parametrize("is_rotated", [False, True])
def test_a_short_decoder_is_not_enough_to_mark_a_unit(rng, is_rotated):
    """All four units decode into view 1 alone, or view 0 alone, but only unit 3 is one view's.

    Units 0 and 1 are halves of one feature. View 0 has the feature of unit 2 in its error.
    """
    codes, axes = np.float32(rng.random((4000, 3)) < 0.2), np.eye(6, dtype="f4")
    other = np.roll(axes, 3, axis=1) if is_rotated else axes
    rows = np.hstack([codes[:, :2] @ other[:2], codes @ axes[:3]])
    filters = np.hstack([np.zeros((4, 6), "f4"), axes[[0, 0, 1, 2]]])
    directions = filters.copy()
    directions[0] = np.r_[other[0], np.zeros(6)]
    params = {
        "encoder": {"kernel": filters.T, "bias": np.zeros(4, "f4")},
        "decoder": {"kernel": directions, "bias": np.zeros(12, "f4")},
    }
    scaling = sae_jax.ops.scaling.Scaling(np.zeros(12), np.ones(12))
    learner = learner_of(LearnSettings.of({"learner": "l1_ae", "hidden": 4, "active": 1}))
    tiling = Tiling((1, 1, 12), (1, 1, 12), (6, 6))
    coder = Coder(learner, CoderWeights(params, scaling), tiling)
    found = sharing.compare_views(coder, rows, lambda _: None)
    assert found.norms.max(axis=1).tolist() == [1, 1, 1, 1]
    assert found.only_in.tolist() == [SHARED_UNIT] * 3 + [1]


@pytest.mark.slow
def test_apply_and_browse_take_a_crosscoders_views_by_name(crosscoder, execute, tmp_path, capsys):
    run, views = crosscoder
    for name, x in views.items():
        np.save(tmp_path / f"{name}.npy", x[:300])
    both = f"b={tmp_path}/b.npy,{tmp_path}/a.npy"
    assert execute(f"apply {run.folder} {both} {tmp_path}/codes.parquet") == 0
    codes = run.model.features({name: x[:300] for name, x in views.items()})
    units = pq.read_table(tmp_path / "codes.parquet")["units"].to_pylist()
    assert units == [np.flatnonzero(row).tolist() for row in codes]
    assert execute(f"browse {run.folder} --data={both} --out={tmp_path}/page.html") == 0
    assert execute(f"apply {run.folder} {tmp_path}/a.npy {tmp_path}/one.npz") == 2
    assert "takes the views a, b" in capsys.readouterr().err
