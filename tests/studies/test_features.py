import re

import numpy as np
import pytest

import sae_jax
from sae_jax.models.extraction import Extraction

SMALL = "features --hidden=16 --patches=2000 --iterations=30"


def test_the_default_run_beats_95_percent_and_its_baseline(run, capsys):
    finished = run("features --baseline --report")
    (row,) = finished.rows
    assert float(row["test_accuracy"]) > 0.95
    parts = sum(float(row[f"{part}_seconds"]) for part in ("learn", "extract", "classify"))
    assert 0 < parts <= float(row["seconds"]) + 0.01
    figures = {path.stem for path in (finished.path / "figures").iterdir()}
    assert figures >= {"patches", "filters", "cost", "confusion"}
    output = capsys.readouterr().out
    assert "baseline: pixels" in output
    assert "dead units" in output
    assert "It is worse than" not in output


def test_a_scan_over_c_learns_and_extracts_once(run, monkeypatch, compilations):
    calls, extract = [], Extraction.extract
    monkeypatch.setattr(Extraction, "extract", lambda *a: calls.append(len(a[1])) or extract(*a))
    first = run(f"{SMALL} --scan=svm_c=1e-5,0.1 --hidden=15")
    assert sorted(calls) == [359, 1438]
    assert first.column("selected") == [0, 1]
    before, learnt = first.rows, next(first.path.glob("stages/learn_filters-*")).stat().st_mtime_ns
    compilations.clear()

    assert run(f"{SMALL} --scan=svm_c=1e-5,0.1 --hidden=15").rows == before
    assert (len(calls), compilations) == (2, [])
    extended = run(f"{SMALL} --scan=svm_c=1e-6,1e-5,0.1 --hidden=15")
    assert extended.rows[:2] == before
    assert extended.column("svm_c") == [1e-5, 0.1, 1e-6]
    assert [p.stat().st_mtime_ns for p in first.path.glob("stages/learn_filters-*")] == [learnt]


def test_x64_and_the_gradient_check(run, capsys):
    flags = "--x64 --check_gradient --normalise=clip --whiten=none --decoder=sigmoid"
    finished = run(f"{SMALL} {flags} --folds=0 --svm_c=1")
    assert float(re.search(r"relative error (\S+);", capsys.readouterr().out)[1]) < 1e-7
    assert finished.weights()["filters/params/encoder/kernel"].dtype == np.float64
    assert (finished.rows[0]["val_accuracy"], finished.rows[0]["selected"]) == ("", "1")
    assert finished.column("test_accuracy")[0] > 0.85


def test_flips_make_predictions_symmetric(run, digits):
    flags = "--flip --classifier=rbf --landmarks=300 --svm_c=10 --folds=1 --whiten=pca"
    finished = run(f"{SMALL} {flags}")
    model, x = sae_jax.load(finished.path), digits[0][:20]
    np.testing.assert_allclose(model.scores(x), model.scores(x[:, :, ::-1]), atol=1e-5)
    assert finished.column("test_accuracy")[0] > 0.85
    assert finished.column("chosen_gamma")[0] in (0.25, 1, 4)


def test_float_images_with_unlabelled_rows(run, digits, save):
    x, y = digits[0][:, :, 1:] * 1e3 - 7.0, np.where(np.arange(1797) % 3, digits[1], np.nan)
    finished = run(f"{SMALL} --data={save('data', x=x, y=y)} --svm_c=0.1 --folds=1")
    assert finished.column("test_accuracy")[0] > 0.9


@pytest.mark.parametrize("preset", ["ramesh", "ramesh_appendix"])
def test_ramesh_presets_learn_stripes(run, save, rng, preset):
    y, ramp = np.arange(200) % 2, np.sin(np.arange(32) + 6 * rng.random((200, 1)))
    x = np.where(y[:, None, None], ramp[:, None], ramp[:, :, None]) + rng.normal(size=(200, 32, 32))
    x = np.uint8(np.clip(128 + 40 * x, 0, 255))[..., None].repeat(3, axis=3)
    flags = "--train_size=150 --patches=1000 --hidden=8 --iterations=50 --svm_c=1 --folds=0"
    data = save("data", x=x, y=y)
    finished = run(f"features --preset={preset} --data={data} --test_folds=1 {flags}")
    assert finished.column("test_accuracy")[0] > 0.85
