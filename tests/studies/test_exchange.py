"""Other libraries' dictionaries, `--init`, sparse codes in Parquet, and probes."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.linear_model import LogisticRegression

import sae_jax
from sae_jax import UsageError

_rng = np.random.default_rng(0)
PLANTED = _rng.normal(size=(48, 24))
CHOSEN = _rng.random((6000, 48)).argsort(axis=1) < 3
X = np.float32(50 * (CHOSEN * _rng.uniform(1, 2, CHOSEN.shape)) @ PLANTED + 100)
SMALL = {"hidden": 48, "active": 3, "batch_size": 128, "iterations": 300}


@pytest.fixture
def w(rng):
    shapes = {"W_enc": (24, 9), "W_dec": (9, 24), "b_dec": 24, "b_enc": 9, "r_mag": 9, "b_mag": 9}
    return {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


def largest(scores, k):
    return scores >= np.sort(scores)[:, -k, None]


def sparsify(folder, w, x):
    arrays = {"encoder.weight": w["W_enc"].T.copy(), "encoder.bias": w["b_enc"]}
    safetensors.numpy.save_file(
        arrays | {n: w[n] for n in ("W_dec", "b_dec")}, folder / "sae.safetensors"
    )
    (folder / "cfg.json").write_text(json.dumps({"k": 2, "activation": "topk", "d_in": 24}))
    z = (x - w["b_dec"]) @ w["W_enc"] + w["b_enc"]
    return z.clip(0) * largest(z, 2)


def gemma_scope(folder, w, x):
    threshold = np.abs(w["r_mag"])
    np.savez(folder / "params.npz", threshold=threshold, **w)
    return (z := x @ w["W_enc"] + w["b_enc"]) * (z > threshold)


def gated(folder, w, x):
    arrays = {"b_gate" if name == "b_enc" else name: array for name, array in w.items()}
    safetensors.numpy.save_file(arrays, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"architecture": "gated"}))
    z = (x - w["b_dec"]) @ w["W_enc"]
    return (z + w["b_enc"] > 0) * (z * np.exp(w["r_mag"]) + w["b_mag"]).clip(0)


def abstopk(folder, w, x):
    safetensors.numpy.save_file(w, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"architecture": "abstopk", "k": 2}))
    return (z := (x - w["b_dec"]) @ w["W_enc"] + w["b_enc"]) * largest(np.abs(z), 2)


@pytest.mark.parametrize("write", [sparsify, gemma_scope, gated, abstopk])
def test_a_foreign_dictionary_is_opened_judged_and_exported_unchanged(
    write, w, study, rng, tmp_path
):
    x = np.float32(3 + 2 * rng.normal(size=(600, 24)))
    codes = write(tmp_path, w, x)
    rebuilt = codes @ w["W_dec"] + w["b_dec"]
    np.testing.assert_allclose(sae_jax.load(tmp_path).features(x), codes, atol=1e-3)
    run = study("learn", x, init=tmp_path, iterations=0)
    run.model.export(tmp_path / "again")
    for model in (sae_jax.load(tmp_path), run.model, sae_jax.load(tmp_path / "again")):
        np.testing.assert_allclose(model.predict(x), rebuilt, atol=5e-3, rtol=1e-4)
    tested = np.load(run.folder / "models/0/predictions.npz")["ids"] - 1
    fvu = np.mean((rebuilt - x)[tested] ** 2) / x[tested].var(axis=0).mean()
    assert run.results[0]["test_fvu"] == pytest.approx(fvu, rel=1e-3)


def test_a_damaged_or_unfit_start_is_named(w, study, tmp_path):
    gemma_scope(tmp_path, w, X)
    for given, message in [
        ({"hidden": 10}, "of 9 units"),
        ({"learner": "topk_ae"}, "is a jumprelu_ae"),
        ({"init": None, "iterations": 0}, "Name one with init"),
    ]:
        with pytest.raises(UsageError, match=message):
            study("learn", X, **{"init": tmp_path / "params.npz"} | given)
    with pytest.raises(UsageError, match="rows of 24, and these are rows of 20"):
        study("learn", X[:, :20], init=tmp_path)
    np.savez(tmp_path / "params.npz", **w)
    with pytest.raises(UsageError, match="has no 'threshold'"):
        sae_jax.load(tmp_path)


@pytest.mark.parametrize(
    "learner",
    ["topk_ae"]
    + [pytest.param(n, marks=pytest.mark.slow) for n in ("jumprelu_ae", "gated_ae", "abs_topk_ae")],
)
def test_training_goes_on_from_an_export_with_each_unit_in_its_place(learner, study, tmp_path):
    first = study("learn", X, learner=learner, **SMALL | {"iterations": 60}, out="first")
    first.model.export(tmp_path / "export")
    np.testing.assert_allclose(
        sae_jax.load(tmp_path / "export").features(X), first.model.features(X), atol=0.02
    )
    given = {
        "init": tmp_path / "export",
        "batch_size": 128,
        "scan": {"learning_rate": [1e-9, 0.01]},
    }
    still, moved = (run := study("learn", X, active=3, iterations=300, **given)).results
    before = first.results[0]
    assert still["test_fvu"] == pytest.approx(before["test_fvu"], rel=0.02)
    assert moved["test_fvu"] < 0.9 * before["test_fvu"]
    assert moved["l0"] == pytest.approx(before["l0"], rel=0.35)
    assert np.median(np.sum(run.model.dictionary * first.model.dictionary, axis=1)) > 0.9


@pytest.mark.slow
def test_abstopk_needs_one_unit_for_both_ends_of_a_direction(study, rng):
    x = np.float32(
        CHOSEN * rng.uniform(1, 2, CHOSEN.shape) * rng.choice([-1, 1], CHOSEN.shape) @ PLANTED
    )
    model = study("learn", x, learner="abs_topk_ae", **SMALL | {"iterations": 600}).model
    cosines = PLANTED @ model.dictionary.T / np.linalg.norm(PLANTED, axis=1)[:, None]
    assert np.abs(cosines).max(axis=1).mean() > 0.95
    assert np.mean(model.features(x) < 0) == pytest.approx(1.5 / 48, rel=0.1)


def test_parquet_has_the_codes_that_are_not_zero(w, execute, tmp_path):
    x = X[:3000] - 100
    codes = gemma_scope(tmp_path, w, x)
    np.save(tmp_path / "x.npy", x)
    assert execute(f"apply {tmp_path}/params.npz {tmp_path}/x.npy {tmp_path}/out.parquet") == 0
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert [*found] == ["id", "units", "values"] and [*found.id] == [*range(1, 3001)]
    assert [[*units] for units in found.units] == [[*np.flatnonzero(row)] for row in codes]
    np.testing.assert_allclose(np.concatenate(found["values"]), codes[codes != 0], atol=1e-2)


@pytest.mark.slow
def test_probes_say_where_units_win_and_where_they_lose(study):
    frame = pd.DataFrame({"v": [*X], "planted": CHOSEN[:, 5], "column": X[:, 3] > 100})
    found = {}
    for label in ("planted", "column"):
        run = study("learn", frame, label=label, **SMALL, out=label)
        probes = pd.read_csv(run.folder / "probes.csv").set_index(["representation", "k"])
        assert len(probes) == 12 and (probes.test_accuracy_low <= probes.test_accuracy).all()
        found[label] = run, probes.test_accuracy

    run, accuracy = found["planted"]
    assert accuracy["units", "1"] > 0.99 and "With 1 for each class, the units beat" in str(run)
    unit = pd.read_csv(run.folder / "label_units.csv").unit[0]
    assert unit == np.argmax(run.model.dictionary @ PLANTED[5])
    tested = np.load(run.folder / "models/0/predictions.npz")["ids"] - 1
    plain = LogisticRegression().fit(np.delete(X, tested, 0) / 100, np.delete(CHOSEN[:, 5], tested))
    assert accuracy["raw", "all"] == pytest.approx(
        plain.score(X[tested] / 100, CHOSEN[tested, 5]), abs=0.01
    )

    other, accuracy = found["column"]
    assert accuracy["raw", "1"] > 0.99 and "the units lose to the raw columns" in str(other)
    np.testing.assert_array_equal(
        other.model.dictionary, run.model.dictionary
    )  # Labels never train.
