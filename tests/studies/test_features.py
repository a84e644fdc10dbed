import re
import threading

import jax
import numpy as np
import pytest

import sae_jax
from sae_jax.engine import matrix
from sae_jax.engine.progress import Interrupted
from sae_jax.models.extraction import FeatureExtractor
from sae_jax.studies.features import plan

SMALL = "features --hidden=16 --patches=2000 --iterations=30"


@pytest.fixture
def extracted(monkeypatch):
    """How many images each extraction is asked for."""
    calls, blocks = [], FeatureExtractor.blocks

    def counting(extraction, images):
        calls.extend([len(images)] if len(images) else [])
        return blocks(extraction, images)

    monkeypatch.setattr(FeatureExtractor, "blocks", counting)
    return calls


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_scan_over_c_learns_and_extracts_once(run, extracted, compilations):
    first = run(f"{SMALL} --scan=svm_c=1e-5,0.1 --hidden=15")
    assert sorted(extracted) == [359, 1438]
    assert first.column("selected") == [0, 1]
    before, learnt = first.rows, next(first.path.glob("stages/learn_filters-*")).stat().st_mtime_ns
    compilations.clear()

    assert run(f"{SMALL} --scan=svm_c=1e-5,0.1 --hidden=15").rows == before
    assert (len(extracted), compilations) == (2, [])
    extended = run(f"{SMALL} --scan=svm_c=1e-6,1e-5,0.1 --hidden=15")
    assert extended.rows[:2] == before
    assert extended.column("svm_c") == [1e-5, 0.1, 1e-6]
    assert [p.stat().st_mtime_ns for p in first.path.glob("stages/learn_filters-*")] == [learnt]


@pytest.mark.slow
def test_x64_and_the_gradient_check(run, capsys):
    flags = "--x64 --check_gradient --normalise=clip --whiten=none --decoder=sigmoid"
    finished = run(f"{SMALL} {flags} --folds=0 --svm_c=1")
    assert float(re.search(r"relative error (\S+);", capsys.readouterr().out)[1]) < 1e-7
    assert finished.weights()["filters/params/encoder/kernel"].dtype == np.float64
    assert (finished.rows[0]["val_accuracy"], finished.rows[0]["selected"]) == ("", "1")
    assert finished.column("test_accuracy")[0] > 0.85


@pytest.mark.slow
def test_flips_make_predictions_symmetric(run, digits):
    flags = "--flip --classifier=rbf --landmarks=300 --svm_c=10 --folds=1 --whiten=pca"
    finished = run(f"{SMALL} {flags}")
    model, x = sae_jax.load(finished.path), digits[0][:20]
    np.testing.assert_allclose(model.scores(x), model.scores(x[:, :, ::-1]), atol=1e-5)
    assert finished.column("test_accuracy")[0] > 0.85
    assert finished.column("chosen_gamma")[0] in (0.25, 1, 4)


@pytest.mark.slow
def test_float_images_with_unlabelled_rows(run, digits, save):
    x, y = digits[0][:, :, 1:] * 1e3 - 7.0, np.where(np.arange(1797) % 3, digits[1], np.nan)
    finished = run(f"{SMALL} --data={save('data', x=x, y=y)} --svm_c=0.1 --folds=1")
    assert finished.column("test_accuracy")[0] > 0.9


@pytest.mark.parametrize("preset", ["ramesh", "ramesh_appendix"])
@pytest.mark.slow
def test_ramesh_presets_learn_stripes(run, save, rng, preset):
    y, ramp = np.arange(200) % 2, np.sin(np.arange(32) + 6 * rng.random((200, 1)))
    x = np.where(y[:, None, None], ramp[:, None], ramp[:, :, None]) + rng.normal(size=(200, 32, 32))
    x = np.uint8(np.clip(128 + 40 * x, 0, 255))[..., None].repeat(3, axis=3)
    flags = "--train_size=150 --patches=1000 --hidden=8 --iterations=50 --svm_c=1 --folds=0"
    data = save("data", x=x, y=y)
    finished = run(f"features --preset={preset} --data={data} --test_folds=1 {flags}")
    assert finished.column("test_accuracy")[0] > 0.85


TINY = {"learner": "random_patches", "hidden": 16, "patches": 2000, "svm_c": 0.1, "folds": 1}


def extract_in_small_steps(monkeypatch):
    monkeypatch.setattr(FeatureExtractor, "batch_size", lambda *_: 100)
    monkeypatch.setattr(plan, "_SCALING_VALUES", 0)
    monkeypatch.setattr(plan, "_FEWEST_SCALING_ROWS", 300)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The SVM's weights from a run that is never stopped and keeps its features in memory."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        extract_in_small_steps(monkeypatch)
        out = tmp_path_factory.mktemp("run")
        run = sae_jax.run("features", out=out, baseline=False, report=False, **TINY)
    return run.model.weights["svm"]["weights"]


def test_extraction_goes_on_from_where_it_was_stopped(
    study, undisturbed, extracted, monkeypatch, tmp_path
):
    extract_in_small_steps(monkeypatch)
    stop, counting = threading.Event(), FeatureExtractor.blocks

    def stopping(extraction, images):
        for number, block in enumerate(counting(extraction, images)):
            if number == 4:
                stop.set()
            yield block

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(FeatureExtractor, "blocks", stopping)
        study("features", stop=stop, checkpoint_seconds=0, **TINY)
    extracted.clear()
    resumed = study("features", **TINY)
    assert extracted == [1438 - 300 - 500, 359]
    np.testing.assert_array_equal(resumed.model.weights["svm"]["weights"], undisturbed)
    assert not [*tmp_path.glob("run/stages/**/part-*")]


def test_features_take_two_bytes_and_train_from_a_file(study, undisturbed, monkeypatch):
    extract_in_small_steps(monkeypatch)
    made, empty = [], matrix._empty
    monkeypatch.setattr(matrix, "_SHARE", 0)
    monkeypatch.setattr(matrix, "_empty", lambda *a: made.append(empty(*a)) or made[-1])
    spilt = study("features", **TINY)
    assert (type(made[1]), made[1].nbytes) == (np.memmap, 2 * 1438 * 64)
    assert jax.device_put(made[1]).unsafe_buffer_pointer() == made[1].ctypes.data
    np.testing.assert_array_equal(spilt.model.weights["svm"]["weights"], undisturbed)


@pytest.mark.slow
def test_a_matrix_filled_on_the_device_is_the_same(study, undisturbed, monkeypatch):
    extract_in_small_steps(monkeypatch)
    monkeypatch.setattr(matrix, "on_cpu", lambda: False)
    there = study("features", checkpoint_seconds=0, **TINY)
    np.testing.assert_array_equal(there.model.weights["svm"]["weights"], undisturbed)


def test_features_with_no_room_anywhere_are_refused_at_once(study):
    with pytest.raises(sae_jax.UsageError, match=r"Lower hidden.*TMPDIR"):
        study("features", **TINY | {"hidden": 10**11})


@pytest.mark.slow
def test_trials_share_their_first_layer_and_show_the_second(run, digits):
    flags = "--learner=l1_ae --encoder=soft_threshold --patch_size=3 --svm_c=0.01 --folds=1"
    finished = run(
        f"features --patches=2000 --iterations=30:20 {flags} --scan=hidden=8,8:24 --report"
    )
    assert [row["hidden"] for row in finished.rows] == ["8", "8:24"]
    assert len([*finished.path.glob("stages/learn_filters-*")]) == 2
    assert (
        finished.rows[1]["explained_variance_2"] != "" == finished.rows[0]["explained_variance_2"]
    )
    assert min(finished.column("test_accuracy")) > 0.95
    assert "units_2" in {path.stem for path in (finished.path / "figures").iterdir()}
    model, x = sae_jax.load(finished.path / "models" / "1"), digits[0][:5]
    assert model.features(x).shape == (5, 4 * 2 * (8 + 24))
    np.testing.assert_allclose(jax.jit(model.encode)(x * 1.0), model.features(x), atol=1e-4)


@pytest.mark.parametrize(
    "flags", ["--hidden=8:8:8 --iterations=10", "--hidden=8:8 --learner=kmeans --encoder=triangle"]
)
@pytest.mark.slow
def test_any_learner_stacks(run, flags):
    finished = run(f"features --patches=1000 --patch_size=3 --svm_c=0.1 --folds=0 {flags}")
    assert finished.column("test_accuracy")[0] > 0.9


@pytest.mark.parametrize(
    ("shape", "settings", "cause"),
    [
        ((1, 64), {}, "1x64.*Use classify"),
        ((64, 1), {"preset": "fast"}, "larger than the 64x1"),
        ((8, 8), {"patch_size": 1}, "patches of one value"),
    ],
)
def test_settings_that_could_show_nothing_are_refused(study, digits, shape, settings, cause):
    with pytest.raises(sae_jax.UsageError, match=cause):
        study("features", (digits[0].reshape(-1, *shape), digits[1]), **settings)
