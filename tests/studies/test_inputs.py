"""Rows that are unlike the rest, in training and in what a model is given."""

import warnings

import numpy as np
import pandas as pd
import pytest

import sae_jax

SMALL = {"hidden": 32, "active": 3, "iterations": 60, "batch_size": 64}
TOKENS = np.random.default_rng(0).normal(size=(100, 12, 16)).astype("f4") + 3


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    out = tmp_path_factory.mktemp("clean")
    return sae_jax.run("learn", TOKENS, out=out, baseline=False, report=False, **SMALL)


@pytest.mark.parametrize(("kind", "value"), [("huge", 100), ("padding", 0), ("padding", np.nan)])
def test_padding_and_huge_rows_change_nothing_and_are_counted(study, clean, kind, value):
    run = study("learn", np.insert(TOKENS, 0, value * TOKENS[::-1, 0], axis=1), **SMALL)
    np.testing.assert_array_equal(run.model.dictionary, clean.model.dictionary)
    (row,), (expected,) = run.results, clean.results
    assert (row["test_fvu"], row["l0"]) == (expected["test_fvu"], expected["l0"])
    assert row[f"{kind}_rows"] == 100


def test_a_long_tail_that_makes_no_score_is_kept(study, rng):
    x = rng.normal(size=(5000, 16)) * np.exp(0.5 * rng.normal(size=(5000, 1)))
    assert "huge_rows" not in study("learn", x, learner="pca").results[0]


def test_a_model_takes_sequences_and_the_frame_that_it_trained_on(study, clean):
    flat = clean.model.features(TOKENS.reshape(-1, 16))
    np.testing.assert_array_equal(clean.model.features(TOKENS), flat.reshape(100, 12, 32))
    assert clean.model.predict(TOKENS).shape == TOKENS.shape
    frame = pd.DataFrame({"text": "a word", "embedding": list(TOKENS[:, 0])})
    model = study("learn", frame, learner="pca").model
    np.testing.assert_array_equal(model.features(frame), model.features(TOKENS[:, 0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: 5 * x, "times as far"),
        (lambda x: 3 + (x - 3) / 50, "varies only 0.02"),
        (lambda x: np.insert(x, 4, 100, axis=0), r"1 of 101 rows \(5\) are far"),
    ],
)
def test_a_model_warns_of_input_that_is_far_from_its_own(clean, change, message):
    with warnings.catch_warnings(action="error"):
        clean.model.features(TOKENS[:, 0])
    with pytest.warns(UserWarning, match=message):
        clean.model.features(change(TOKENS[:, 0]))


def test_a_line_goes_on_and_a_network_says_which_rows_it_clips(study, rng):
    x = rng.uniform(0, 10, 600)
    line, new = pd.DataFrame({"x": x, "y": 3 * x + 1}), pd.DataFrame({"x": [15, 30, 100]})
    with pytest.warns(UserWarning, match=r"\(3\) are far"):
        found = study("map", line, label="y", method="ridge").model.predict(new)
    np.testing.assert_allclose(found[:, 0], [46, 91, 301], rtol=1e-5)
    with pytest.warns(UserWarning, match=r"\(2, 3\) are clipped: column x"):
        study("map", line, label="y", layers=4, epochs=1, dropout=0, out="mlp").model.predict(new)


@pytest.mark.parametrize(("learner", "components"), [("kmeans", 1), ("random", 16)])
def test_the_baseline_has_the_l0_that_the_trial_turned_out_to_have(study, learner, components):
    run = study("learn", TOKENS, learner=learner, hidden=32, baseline=True)
    assert sae_jax.load(run.folder / "models/baseline").dictionary.shape == (components, 16)
    assert run.results[0]["baseline"] == "pca"


def test_a_control_code_in_a_label_is_shown_as_text(study, execute, rng, tmp_path, capsys):
    frame = pd.DataFrame({"a": rng.normal(size=600), "label": rng.choice(["\x1b[2Jx", "y"], 600)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    run = study("classify", frame, method="linear", report=True, verbose=True)
    assert execute(f"apply {run.folder} {tmp_path}/a.csv {tmp_path}/out.csv") == 0
    texts = [run.folder / "report.html", run.folder / "mistakes.csv", tmp_path / "out.csv"]
    for text in [*(path.read_text() for path in texts), "".join(capsys.readouterr())]:
        assert "\x1b" not in text
        assert "\\x1b[2Jx" in text


@pytest.mark.parametrize("suffix", ["npz", "csv"])
def test_apply_reads_and_writes_a_block_at_a_time(clean, execute, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("sae_jax.data.readers.parts.MOST_LOADED_VALUES", 0)
    monkeypatch.setattr("sae_jax.data.dataset._BLOCK_VALUES", 16 * 100)
    monkeypatch.setattr("sae_jax.data.limits.MAX_ARRAY_BYTES", TOKENS.nbytes // 2)
    monkeypatch.setattr("sae_jax.data.lazy._BLOCK_BYTES", 4096)
    (tmp_path / "shards").mkdir()
    for name, half in zip(("a", "longer"), np.split(TOKENS, 2), strict=True):
        np.save(tmp_path / f"shards/{name}.npy", half)
    assert execute(f"apply {clean.folder} {tmp_path}/shards {tmp_path}/out.{suffix}") == 0
    if suffix == "npz":
        ids, codes = (np.load(tmp_path / "out.npz")[name] for name in ("ids", "features"))
    else:
        ids, codes = np.split(pd.read_csv(tmp_path / "out.csv").to_numpy(), [1], axis=1)
    assert ids.ravel()[[0, -1]].tolist() == ["a.npy[0][0]", "longer.npy[49][11]"]
    monkeypatch.undo()
    expected = clean.model.features(TOKENS).reshape(-1, 32)
    np.testing.assert_allclose(codes.astype(float), expected, atol=1e-6)
