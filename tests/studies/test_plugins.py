"""A user's own learner, objective or encoder is treated like a built-in one."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sae_jax
from sae_jax.models.learners import LEARNERS
from sae_jax.settings import Registry

PLUGINS = Path(__file__).parents[2] / "experiments" / "plugins"
SMALL = {"hidden": 16, "patches": 2000, "svm_c": 0.1, "folds": 1}


class Gated(sae_jax.Learner):
    threshold: float = 0.5

    def activate(self, encoder, preactivation):
        return jnp.where(preactivation > self.threshold, preactivation, 0)


class Tracking(sae_jax.Learner):
    """Its state, a moving mean of each unit's preactivation, becomes a threshold."""

    def start(self, params):
        return {"mean": jnp.zeros(self.hidden)}

    def step(self, params, state, key, x):
        preactivation = x @ params["encoder"]["kernel"] + params["encoder"]["bias"]
        error = jnp.mean((self.decode(params, jax.nn.relu(preactivation)) - x) ** 2)
        return {"error": error}, {"mean": 0.9 * state["mean"] + 0.1 * preactivation.mean(axis=0)}

    def finish(self, params, state):
        return params | {"encoder": params["encoder"] | {"cut": state["mean"]}}

    @sae_jax.unitwise
    def activate(self, encoder, preactivation):
        return jax.nn.relu(preactivation - encoder["cut"])


class MostlyDead(sae_jax.Learner):
    def activate(self, encoder, preactivation):
        return jax.nn.relu(preactivation) * (jnp.arange(self.hidden) < 6)


def keep_the_contract(learner, study, execute, digits, tmp_path):
    run = study(
        "features", **SMALL, learner=learner, iterations=40 if learner == "sparse_ae" else 200
    )
    (row,) = run.results
    assert row["status"] == "ok"
    assert row["dead_units"] < SMALL["hidden"] / 2, "most units are dead"
    assert row["test_accuracy"] > 0.7
    assert execute(f"apply {run.folder} digits {tmp_path}/out.npz") == 0
    applied, stored = (
        np.load(tmp_path / "out.npz"),
        np.load(run.folder / "models/0/predictions.npz"),
    )
    np.testing.assert_array_equal(applied["predictions"][stored["ids"] - 1], stored["predictions"])
    np.testing.assert_array_equal(run.model.features(digits[0][:2]), applied["features"][:2])


@pytest.mark.parametrize("learner", [*LEARNERS.names, Gated, Tracking])
@pytest.mark.slow
def test_every_learner_keeps_the_contract(learner, study, execute, digits, tmp_path):
    keep_the_contract(learner, study, execute, digits, tmp_path)


def test_the_contract_fails_a_learner_of_dead_units(study, execute, digits, tmp_path):
    with pytest.raises(AssertionError, match="most units are dead"):
        keep_the_contract(MostlyDead, study, execute, digits, tmp_path)


def forget():
    for registry in Registry.every:
        registry.plugged.clear()


@pytest.mark.slow
def test_a_file_is_scanned_resumed_and_never_run_unasked(run, execute, tmp_path, capsys):
    plugin = Path(shutil.copy(PLUGINS / "hoyer.py", tmp_path))
    flags = " ".join(f"--{name}={value}" for name, value in SMALL.items())
    command = f"features {flags} --plugin={plugin} --learner=hoyer --iterations=300"
    first = run(f"{command} --scan=spread=0").rows
    finished = run(f"{command} --scan=spread=0,3 --report")
    assert finished.column("seconds")[0] == float(first[0]["seconds"])
    dense, sparse = finished.column("active_units")
    assert sparse < dense / 2
    history = np.load(finished.path / "models/1/history.npz")
    terms = history["learner/reconstruction"] + history["learner/sparsity"]
    np.testing.assert_allclose(terms, history["learner/loss"], rtol=1e-5)
    assert len(terms) >= 30

    forget()
    assert execute(f"apply {finished.path} digits {tmp_path}/out.csv") == 2
    assert "needs the plug-in learner 'hoyer'" in capsys.readouterr().err
    assert execute(f"report {finished.path}") == 0
    assert execute(f"apply {finished.path} digits {tmp_path}/out.csv --plugin={plugin}") == 0

    fresh = f"import sae_jax; sae_jax.open_run({str(finished.path)!r}, {str(plugin)!r}).model"
    subprocess.run([sys.executable, "-c", fresh], check=True)

    plugin.write_text(f"# A comment changes nothing.\n{plugin.read_text()}")
    run(f"{command} --scan=spread=0,3")
    plugin.write_text(plugin.read_text().replace("1e-2", "1e-1"))
    run(f"{command} --scan=spread=0,3,1", status=2)
    assert "learner hoyer changed" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="has changed"):
        sae_jax.load(finished.path, plugins=plugin)


@pytest.mark.slow
def test_an_edited_helper_in_a_notebook_is_other_code(study):
    notebook = {"sae_jax": sae_jax, "jnp": jnp, "__name__": "notebook"}
    exec("def gap(a, b): return jnp.mean((a - b) ** 2)", notebook)
    exec(
        "class Close(sae_jax.Objective):\n"
        "    weight: float = sae_jax.setting(1.0, traced=True)\n"
        "    def loss(self, a, b):\n"
        "        spread = jnp.mean((a.var(axis=0) - 1) ** 2 + (b.var(axis=0) - 1) ** 2)\n"
        "        return {'gap': self.weight * gap(a, b), 'spread': spread}",
        notebook,
    )
    small = {"layers": 16, "components": 2, "epochs": 30, "objective": notebook["Close"]}
    run = study("correlate", **small, learning_rate=0.01, scan={"weight": [0, 1]})
    apart, close = (row["test_correlation"] for row in run.results)
    assert apart < close - 0.4
    notebook["weight"] = "a variable that only shares a setting's name"
    assert (
        study("correlate", **small, learning_rate=0.01, scan={"weight": [0, 1]}).results
        == run.results
    )
    exec("def gap(a, b): return 0 * jnp.mean(a)", notebook)
    with pytest.raises(sae_jax.UsageError, match="objective close changed"):
        study("correlate", **small, learning_rate=0.01, scan={"weight": [0, 1]})
    edited = study("correlate", **small, learning_rate=0.01, scan={"weight": [0, 1]}, out="new")
    assert [row["test_correlation"] for row in edited.results] == pytest.approx(
        [apart] * 2, rel=1e-3
    )


@pytest.mark.parametrize(("name", "least"), [("correlate", 2.5), ("map", -0.065)])
@pytest.mark.slow
def test_a_linen_encoder_trains_and_applies(run, execute, tmp_path, digits, name, least):
    plugin = f"--plugin={PLUGINS / 'convolutional.py'}"
    flags = "--channels=4:8 --layers=32 --epochs=15 --learning_rate=0.01"
    flags += " --components=4" * (name == "correlate")
    finished = run(f"{name} {plugin} --encoder=convolutional {flags}")
    row = finished.rows[0]
    assert (
        float(row["test_correlation"]) if name == "correlate" else -float(row["test_mse"])
    ) > least
    assert any(
        "batch_stats" in array and "mean" in array and values.any()
        for array, values in finished.weights().items()
    )
    forget()
    assert execute(f"apply {finished.path} digits {tmp_path}/out.csv {plugin}") == 0
    assert len(list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))) == 1798
