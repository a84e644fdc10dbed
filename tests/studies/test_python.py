"""Studies and `train` from Python."""

import struct

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event

import sae_jax
from sae_jax.engine.chunks import Chunk
from sae_jax.engine.progress import Interrupted
from sae_jax.storage.runs import RunFolder
from sae_jax.studies.runs import trial_title

SMALL = {"hidden": 6, "patches": 300, "iterations": 25, "svm_c": 0.1, "folds": 1}


def test_results_are_the_typed_rows_of_the_table(study):
    run = study("map", epochs=1, scan={"layers": [4, (4, 3)], "l2": "0,0.1"})
    stored, frame = pd.read_csv(run.folder / "results.csv"), pd.DataFrame(run.results)
    assert list(frame.pop("layers")) == [(4,), (4,), (4, 3), (4, 3)]
    pd.testing.assert_frame_equal(
        frame.fillna(-1), stored.drop(columns="layers").fillna(-1), check_dtype=False
    )
    assert sae_jax.open_run(run.folder).results == run.results
    assert run.model.settings.l2 == frame.l2[frame.selected.argmax()]


def test_auto_settings_that_change_under_a_scan_are_shown(study):
    run = study("map", method="ridge", ridge=0.1, scan={"train_size": [100, 200]})
    assert [row["labelled"] for row in run.results] == [100, 200]
    assert any("labelled was left on auto" in finding for finding in run.findings)
    assert trial_title(run.stored, 0).startswith("Trial 0 (train_size=100, labelled=100")


def test_naming_the_best_trial_reads_no_other_result(study, monkeypatch):
    folder = study("map", method="ridge", scan={"ridge": [1e4, 0.1, 1e5]}).folder
    read, result = [], RunFolder.result
    monkeypatch.setattr(RunFolder, "result", lambda run, n: read.append(n) or result(run, n))
    title = trial_title(sae_jax.open_run(folder).stored)
    assert title == f"Trial 1 (ridge=0.1) of {folder}, which has the best val_mse."
    assert read == ["best"]


@pytest.mark.slow
def test_jax_contexts_reach_the_threads(study, monkeypatch):
    seen, run = [], Chunk.run

    def spy(*arguments):
        seen.append(
            (jax.default_matmul_precision.value, jax.default_device.value, jax.debug_nans.value)
        )
        return run(*arguments)

    monkeypatch.setattr(Chunk, "run", spy)
    with (
        jax.default_matmul_precision("float32"),
        jax.default_device(jax.devices()[0]),
        jax.debug_nans(True),
    ):
        assert study("features", **SMALL | {"svm_c": None}).results[0]["status"] == "ok"
        assert study("map", layers=4, epochs=2, out="map").results[0]["status"] == "ok"
        with pytest.raises(FloatingPointError):
            sae_jax.train(
                lambda w, *_: jnp.log(w),
                lambda *_: -jnp.ones(()),
                jnp.ones(2),
                steps=1,
                batch_size=1,
            )
    assert set(seen) == {("float32", jax.devices()[0], True)}


def scalars(folder):
    found = {}
    for path in folder.iterdir():
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                found.setdefault(value.tag, []).append(value.simple_value)
    return found


@pytest.mark.slow
def test_tensorboard_gets_each_trials_terms(study):
    run = study("features", **SMALL, scan={"rho": [0.05, 0.2]}, tensorboard=True)
    for trial in "01":
        curves, history = (
            scalars(run.folder / "tensorboard" / trial),
            np.load(run.folder / "models" / trial / "history.npz"),
        )
        for term in ("loss", "sparsity"):
            stored = history[f"learner/{term}"]
            np.testing.assert_allclose(
                curves[f"learn_filters/{term}"], stored[np.isfinite(stored)], rtol=1e-6
            )


def test_train_stores_and_resumes(tmp_path, monkeypatch, rng):
    x = jnp.asarray(rng.normal(size=(40, 2)))

    def train(power=2, **keywords):
        def loss(params, batch, key, s):
            return {
                "fit": jnp.mean((params[0] - batch) ** power),
                "decay": s.decay * params[1] ** 2,
            }

        keywords = {"scan": {"decay": [0.1, 1.0]}, "out": tmp_path} | keywords
        return sae_jax.train(
            loss,
            lambda *_: (jnp.zeros(2), jnp.ones(())),
            x,
            steps=50,
            batch_size=8,
            checkpoint_seconds=0,
            **keywords,
        )

    def die(self, task, fraction):
        if 0.5 < fraction < 1:
            raise KeyboardInterrupt

    expected = train(out=None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sae_jax.engine.progress.Progress.update", die)
        train()
    assert list(tmp_path.glob("stages/checkpoint-*"))
    resumed = train()
    monkeypatch.setattr(Chunk, "run", lambda *_: pytest.fail("trained again"))
    for fits in (resumed, train()):
        jax.tree.map(
            np.testing.assert_array_equal,
            [f["params"] for f in fits],
            [f["params"] for f in expected],
        )
    assert list(pd.read_csv(tmp_path / "results.csv").decay) == [0.1, 1.0]
    with pytest.raises(sae_jax.UsageError, match="other code"):
        train(power=4)


def test_static_values_that_differ_only_in_their_nesting_are_two_trials(tmp_path):
    def loss(w, x, key, s):
        return jnp.mean((w - len(s.widths[0])) ** 2)

    scan = {"widths": [((64, 64), (32,)), ((64,), (64, 32))]}
    fits = sae_jax.train(
        loss, lambda *_: jnp.zeros(()), jnp.ones(4), steps=9, scan=scan, static=scan, out=tmp_path
    )
    assert [round(float(fit["params"]), 3) for fit in fits] == [2, 1]


@pytest.mark.slow
def test_a_stopped_cross_validation_keeps_its_finished_folds(tmp_path, rng, monkeypatch):
    x, run, finished = rng.normal(size=(100, 4)), Chunk.run, []

    def correlate(most):
        def counted(chunk, *arguments):
            if len(finished) >= most:
                raise Interrupted
            results = run(chunk, *arguments)
            finished.extend(task.key for task in chunk.tasks)
            return results

        monkeypatch.setattr(Chunk, "run", counted)
        settings = {"layers": 8, "epochs": 2, "test_folds": 2, "baseline": False, "report": False}
        return sae_jax.run("correlate", (x, x**2), out=tmp_path, **settings)

    with pytest.raises(Interrupted):
        correlate(most=2)
    assert correlate(most=99).results[0]["status"] == "ok"
    assert len(finished) == len(set(finished)) == 6
    assert not list(tmp_path.glob("stages/checkpoint-*"))
