import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sae_jax
from sae_jax.data import Source
from sae_jax.studies import study_named
from sae_jax.studies.features import resolve

STORED = Path(__file__).parent
FORMAT_1 = STORED / "format_1"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished_ridge(tmp_path_factory):
    out = tmp_path_factory.mktemp("ridge")
    sae_jax.run("map", method="ridge", out=out, baseline=False, report=False)
    return out


@pytest.fixture
def ridge_folder(finished_ridge, tmp_path):
    """A copy of one finished run, where `run` writes."""
    return shutil.copytree(finished_ridge, tmp_path / "run")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("map --method=mean", "--method=ridge, not mean"),
        ("map --method=ridge --x64", "x64"),
        ("correlate --method=cca", "study map, not correlate"),
        ("map --method=ridge --data=DATA", "other data"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(
    run, ridge_folder, capsys, save, rng, other, message
):
    before = snapshot(ridge_folder)
    data = save("data", x=rng.random((50, 2)), y=rng.random((50, 2)))
    run(other.replace("DATA", str(data)), status=2)
    assert message in capsys.readouterr().err
    assert snapshot(ridge_folder) == before


def test_only_may_add_trials_under_the_same_flags(run):
    run("map --preset=mohammadi --only=ridge")
    run("map --preset=mohammadi --only=mean --labelled=10", status=2)
    assert [row["name"] for row in run("map --preset=mohammadi --only=mean").rows] == [
        "ridge",
        "mean",
    ]


@pytest.mark.parametrize("name", ["thesis.tex", "config.json"])
def test_a_folder_of_other_files_is_left_alone(run, tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("{}")
    run("map --method=mean", status=2)
    assert [path.name for path in (tmp_path / "run").iterdir()] == [name]


@pytest.mark.parametrize(
    "folder", sorted(STORED.glob("format_*/*")), ids=lambda p: f"{p.parent.name}-{p.name}"
)
def test_runs_of_every_format_open(execute, tmp_path, folder, open_run):
    study = folder.name
    stored = open_run(shutil.copytree(folder, tmp_path / study))
    rows = stored.rows
    assert execute(f"report {stored.path}") == 0
    assert stored.rows == rows
    assert sae_jax.open_run(stored.path).results[0]["seconds"] == float(rows[0]["seconds"])
    model, x = sae_jax.load(stored.path), study_named(study).load(Source(), 1).test.x
    if study == "learn":
        errors = (model.predict(x) - x) ** 2
        assert errors.sum() == pytest.approx(
            stored.predictions(name="squared_error").sum(), rel=1e-3
        )
    elif model.predicts:
        np.testing.assert_allclose(model.predict(x), stored.predictions(), atol=1e-4)
    else:
        np.testing.assert_allclose(
            model.features(x), stored.predictions(name="features"), atol=1e-3
        )


def test_damaged_and_newer_models_are_explained(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "map" / "models" / "0", tmp_path / "model")
    (folder / "weights.npz").write_bytes((folder / "weights.npz").read_bytes()[:500])
    with pytest.raises(sae_jax.UsageError, match="damaged"):
        sae_jax.load(folder)
    (folder / "model.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(sae_jax.UsageError, match="Upgrade"):
        sae_jax.load(folder)


def test_a_run_of_format_1_takes_no_new_trials(run, tmp_path, capsys):
    before = snapshot(folder := shutil.copytree(FORMAT_1 / "map", tmp_path / "run"))
    run("map --train_size=300 --layers=4 --scan=epochs=2,3", status=2)
    assert "release 0.1.0" in capsys.readouterr().err
    assert snapshot(folder).items() >= before.items()


def test_the_users_files_in_a_run_are_kept(run, tmp_path):
    (tmp_path / "run").mkdir()
    (hidden := tmp_path / "run" / ".download.partial").write_text("mine")
    finished = run("map --method=ridge --scan=ridge=100")
    (note := finished.path / "models/best/note.txt").write_text("mine")
    finished = run("map --method=ridge --scan=ridge=100,0.01")
    finished.assert_same_weights(finished, "best", 1)
    assert (hidden.read_text(), note.read_text()) == ("mine", "mine")


@pytest.mark.parametrize("trial", ["best", "0"])
@pytest.mark.parametrize("name", ["weights.npz", "model.json", "result.json"])
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:99] + bytes(99) + data[198:]]
)
def test_a_damaged_model_is_mended(run, ridge_folder, digits, trial, name, damage):
    x, path = digits[0][:3], ridge_folder / "models" / trial / name
    expected = sae_jax.load(ridge_folder).predict(x)
    path.write_bytes(damage(path.read_bytes()))
    run("map --method=ridge")
    np.testing.assert_array_equal(sae_jax.load(path.parent).predict(x), expected)
    assert json.loads((path.parent / "result.json").read_text())["trial"] == 0


@pytest.mark.slow
def test_an_edit_of_the_package_adds_no_trials_unawares(run, save, rng, tmp_path):
    data = save("pairs", x=rng.random((1500, 2)), y=rng.random((1500, 2)))
    run(command := f"map --method=ridge --data={data} --scan=ridge=1")
    package = shutil.copytree(Path(sae_jax.__file__).parent, tmp_path / "sae_jax")
    source = package / "models" / "linear.py"
    source.write_text(source.read_text() + "EDITED = True\n")
    words = f"{command},2 --nobaseline --noreport --out=run".split()
    code = "from sae_jax.cli.main import execute; "
    code += f"print(execute({words}), execute({[*words, '--mix_code']}))"
    edited = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (edited.stdout.split()[-2:], "--mix_code" in edited.stderr) == (["2", "0"], True)
    assert "different code" in edited.stdout
    assert len({row["code"] for row in sae_jax.open_run(tmp_path / "run").results}) == 2


@pytest.mark.slow
def test_the_precision_that_auto_chose_belongs_to_the_trial(run, monkeypatch, capsys):
    command = "features --learner=random_patches --hidden=4 --patches=100 --folds=1"
    monkeypatch.setattr(resolve, "bfloat16_is_faster", lambda: False)
    run(f"{command} --scan=svm_c=1")
    monkeypatch.setattr(resolve, "bfloat16_is_faster", lambda: True)
    run(f"{command} --scan=svm_c=1,2", status=2)
    assert "--precision=full" in capsys.readouterr().err
    assert run(f"{command} --scan=svm_c=1,2 --precision=full").column("svm_c") == [1, 2]
