import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sae_jax

FORMAT_1 = Path(__file__).parent / "format_1"


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("map --method=ridge", "--method=mean, not ridge"),
        ("map --method=mean --x64", "x64"),
        ("correlate --method=cca", "study map, not correlate"),
        ("map --method=mean --data=DATA", "other data"),
    ],
)
def test_other_settings_are_refused_and_nothing_changes(run, capsys, save, rng, other, message):
    folder = run("map --method=mean").path
    before = snapshot(folder)
    data = save("data", x=rng.random((50, 2)), y=rng.random((50, 2)))
    run(other.replace("DATA", str(data)), status=2)
    assert message in capsys.readouterr().err
    assert snapshot(folder) == before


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


@pytest.mark.parametrize("study", ["features", "classify", "correlate", "map"])
def test_runs_of_format_1_open(execute, tmp_path, study, open_run):
    from sae_jax.data import Source
    from sae_jax.studies import STUDIES

    stored = open_run(shutil.copytree(FORMAT_1 / study, tmp_path / study))
    rows = stored.rows
    assert execute(f"report {stored.path}") == 0
    assert stored.rows == rows
    model, x = sae_jax.load(stored.path), STUDIES[study].recipe.load(Source()).test.x
    if model.predicts:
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
