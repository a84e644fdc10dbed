"""With no setting of the model given, a network is the model only if it beats the linear method."""

import numpy as np
import pytest
import threadpoolctl

import sae_jax
from sae_jax.data import Source
from sae_jax.engine.chunks import Chunk
from sae_jax.engine.tasks import walk
from sae_jax.estimators import Mapper
from sae_jax.studies import study_named
from sae_jax.studies.runs import expand_trials

PLAIN = {"classify": "linear", "correlate": "cca", "map": "ridge"}
NETWORK = {"classify": "mlp", "correlate": "dcca", "map": "mlp"}


def table(name, rng, rows, columns, *, curved=False):
    x = rng.normal(size=(rows, columns))
    signal = x[:, 0] * x[:, 1] if curved else x[:, 0] - x[:, 1]
    return x, (signal > 0).astype(int) if name == "classify" else signal[:, None]


@pytest.mark.parametrize("name", PLAIN)
def test_a_network_that_wins_is_the_model(study, rng, name):
    x, y = table(name, rng, 1500, 2, curved=True)
    run = study(name, (x, y), baseline=True)
    (row,), metric = run.results, study_named(name).metric
    assert row["chosen_method"] == run.model.settings.method == NETWORK[name]
    gain = row[f"test_{metric.name}"] - row[f"baseline_test_{metric.name}"]
    assert metric.sign * gain > 0.3


@pytest.mark.parametrize("name", PLAIN)
def test_the_linear_method_replaces_a_network_that_loses(study, rng, name):
    x, y = table(name, rng, 1500, 2)
    alone = {} if name == "correlate" else {"linear": 0.0}
    run = study(name, (x, y), fallback=True, layers=1, epochs=2, learning_rate=1e-6, **alone)
    plain = study(name, (x, y), method=PLAIN[name], out="plain")
    assert run.results[0]["chosen_method"] == PLAIN[name]
    assert "did not beat it" in run.findings[-1]
    use = sae_jax.Model.features if name == "correlate" else sae_jax.Model.predict
    np.testing.assert_array_equal(use(sae_jax.load(run.folder), x), use(plain.model, x))


def test_an_exact_line_is_left_to_ridge_regression_by_default(rng):
    x, y = table("map", rng, 300, 3)
    mapper = Mapper().fit(x, y)
    np.testing.assert_allclose(mapper.predict(x), y, atol=1e-3)


@pytest.mark.parametrize("name", PLAIN)
def test_a_small_wide_table_trains_no_network(rng, name):
    chosen = study_named(name)
    data = chosen.load(Source(table(name, rng, 64, 300)), None)
    s = chosen.resolve(chosen.settings(), data)
    assert s.method == PLAIN[name]
    assert all(task.stage.on_host for task in walk([chosen.plan(s, data)]))


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize(
    ("given", "scan", "falls_back"),
    [
        ({"seed": 3, "train_size": 900}, {}, True),
        ({}, {"seed": [0, 1]}, True),
        ({"epochs": 3}, {}, False),
        ({}, {"l2": [0.0, 0.1]}, False),
    ],
)
def test_a_setting_of_the_model_asks_for_the_network(name, given, scan, falls_back):
    chosen = study_named(name)
    data = chosen.load(Source(), None)
    resolved = [chosen.resolve(t.settings, data) for t in expand_trials(chosen, given, scan=scan)]
    assert {s.fallback for s in resolved} == {falls_back}
    assert len({s.method for s in resolved}) == 1


def test_test_rows_have_no_say_in_the_choice(study, rng):
    x, y = table("map", rng, 1500, 2)
    chosen = []
    for number, truth in enumerate([y[:200], x[:200, :1] * x[:200, 1:]]):
        data = {"x_train": x[200:], "y_train": y[200:], "x_test": x[:200], "y_test": truth}
        chosen.append(study("map", data, out=f"run{number}").model.predict(x))
    np.testing.assert_array_equal(*chosen)


@pytest.mark.slow
def test_folds_share_one_compilation_and_one_thread_of_blas(study, rng, compilations, monkeypatch):
    run, threads = Chunk.run, set()

    def watched(*arguments):
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        threads.update(pool["num_threads"] for pool in pools)
        return run(*arguments)

    monkeypatch.setattr(Chunk, "run", watched)
    x = rng.normal(size=(103, 5))
    study("correlate", (x, x**2), layers=7, epochs=2, test_folds=4)
    assert compilations.count("jit(deep_cca_advance)") == 1
    assert threads == {1}
