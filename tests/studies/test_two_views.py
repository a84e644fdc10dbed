import dataclasses

import jax
import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV

import sae_jax
from sae_jax.data import Source, from_arrays, load_paired
from sae_jax.engine.tasks import walk
from sae_jax.studies import runner
from sae_jax.studies.correlate.study import STUDY as CORRELATE
from sae_jax.studies.map.study import STUDY as MAP


@pytest.fixture
def sensors(rng):
    """Two views of three causes, related in a way that no linear method sees in full."""
    causes = rng.uniform(-2, 2, size=(1500, 3))
    x = causes @ rng.normal(size=(3, 6)) + 0.05 * rng.normal(size=(1500, 6))
    y = np.c_[causes[:, 0], causes[:, 1:] ** 2] @ rng.normal(size=(3, 4))
    return x, y + 0.05 * rng.normal(size=(1500, 4))


@pytest.mark.slow
def test_nonlinear_methods_beat_linear_cca(run, save, sensors):
    flags = (
        f"--data={save('data', x=sensors[0], y=sensors[1])} --components=3 --layers=32 --epochs=100"
    )
    finished = run(
        f"correlate {flags} --landmarks=200 --learning_rate=0.01 --scan=method=cca,kcca,dcca"
    )
    linear, kernel, deep = finished.column("test_correlation")
    assert linear < 1.4 < 2.7 < min(kernel, deep) <= 3
    full_batch = run(f"correlate {flags} --solver=lbfgs --objective=sum --outputs=4", "lbfgs")
    assert full_batch.column("test_correlation")[0] > 2.7


def test_scores_are_held_out(run, save, rng):
    data = save("noise", x=rng.normal(size=(300, 40)), y=rng.normal(size=(300, 30)))
    finished = run(f"correlate --data={data} --method=cca --components=20")
    assert abs(finished.column("test_correlation")[0]) < 2


@pytest.mark.slow
def test_the_weight_trades_reconstruction_for_correlation(run):
    flags = "--method=correlated_ae --layers=32 --components=4 --epochs=60 --learning_rate=0.01"
    finished = run(f"correlate {flags} --scan=correlation_weight=0,10 --report")
    for column in ("test_correlation", "reconstruction"):
        assert finished.column(column)[0] < finished.column(column)[1]
    assert {"trade_off", "spectrum"} <= {
        path.stem for path in (finished.path / "figures").iterdir()
    }


def test_units_change_nothing_but_the_units(run, save, sensors):
    x, y = sensors
    plain, wild = (
        save("plain", x=x, y=y),
        save("wild", x=x * np.logspace(-8, 8, 6), y=1e5 * y + 1e12),
    )
    scores = [
        run(f"{command} --data={data}", f"{data.stem}-{index}").column(column)[0]
        for index, (command, column) in enumerate(
            [
                ("correlate --method=cca", "test_correlation"),
                ("map --layers=16 --epochs=5", "test_mse"),
            ]
        )
        for data in (plain, wild)
    ]
    assert scores[1] == pytest.approx(scores[0], rel=1e-3)
    assert scores[3] == pytest.approx(1e10 * scores[2], rel=1e-2)


@pytest.mark.parametrize("method", ["mean", "ridge", "kernel_ridge"])
def test_closed_forms_match_scikit_learn(sensors, method):
    x, y = ((view[:300] - view[:300].mean(axis=0)) / view[:300].std(axis=0) for view in sensors)
    data = from_arrays(x, y, paired=True, validation=False)
    settings = MAP.settings(method=method, ridge=0.01, gamma=1.0)
    found = runner.fit(MAP, settings, data)[0].predict(x)
    if method == "kernel_ridge":
        # Adding a large constant to the kernel leaves the intercept all but unpenalised.
        gram = np.exp(-((x[:, None] - x) ** 2).sum(axis=2) / 6) + 1e4
        expected = KernelRidge(2.99, kernel="precomputed").fit(gram, y).predict(gram)
    else:
        expected = Ridge(2.99 if method == "ridge" else 1e30).fit(x, y).predict(x)
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("method", "all_pairs"),
    [*((m, False) for m in ("ridge", "mlp", "ae", "ae_dcca", "correlated_ae")), ("ae_dcca", True)],
)
@pytest.mark.slow
def test_no_stage_trains_on_a_pairing_beyond_the_limit(rng, method, all_pairs):
    whole = load_paired(Source())
    settings = MAP.settings(
        method=method, labelled=100, layers=(12, 8), epochs=3, pretrain_epochs=1,
        correlation_steps=5, correlate_all_pairs=all_pairs,
    )  # fmt: skip

    def predictions(order):
        data = dataclasses.replace(
            whole, train=whole.train.with_views(whole.train.x, whole.train.y[order])
        )
        return runner.fit(MAP, settings, data)[0].predict(whole.test.x)

    scrambled = np.r_[:100, 100 + rng.permutation(len(whole.train) - 100)]
    assert np.array_equal(predictions(np.sort(scrambled)), predictions(scrambled)) != all_pairs


def test_a_blend_lies_between_its_parts(sensors):
    data = from_arrays(sensors[0][:300], sensors[1][:300], paired=True, validation=True)
    base = MAP.settings(layers=8, epochs=2, gamma=1.0)
    network, kernel, blend = (
        runner.fit(MAP, base.replace(**change), data)[0].predict(sensors[0])
        for change in ({}, {"method": "kernel_ridge"}, {"blend": 0.25})
    )
    np.testing.assert_allclose(blend, 0.75 * network + 0.25 * kernel, atol=1e-4)


@pytest.mark.slow
def test_networks_beat_ridge_on_image_halves(run, digits):
    flags = "--layers=64 --epochs=40 --learning_rate=0.01 --pretrain_epochs=5 --warp=0.2 --report"
    finished = run(f"map {flags} --scan=method=mean,ridge,mlp,ae")
    mean, ridge, *networks = finished.column("test_mse")
    assert max(networks) < ridge < mean
    assert (finished.path / "figures" / "predictions.png").exists()
    predicted = sae_jax.load(finished.path).predict(digits[0][:5, :, :4])
    assert predicted.shape == (5, 8, 4, 1)
    assert 0 <= predicted.min() < predicted.max() <= 1


def test_ridge_and_cca_are_exact_on_collinear_spectra(study, rng):
    band, amount = np.linspace(0, 1, 100), rng.normal(size=(600, 1))
    peak = 3e-4 * amount * np.exp(-(((band - 0.6) / 0.1) ** 2))
    x = 3 + rng.normal(size=(600, 1)) + peak + 1e-5 * rng.normal(size=(600, 100))
    data = {"x_train": x[:400], "y_train": amount[:400], "x_test": x[400:], "y_test": amount[400:]}
    reference = RidgeCV(np.logspace(-12, 0)).fit(x[:400], amount[:400, 0])
    peer = np.mean((reference.predict(x[400:]) - amount[400:, 0]) ** 2)
    assert study("map", data, method="ridge").results[0]["test_mse"] < 1.2 * peer < 2e-4
    assert study("correlate", data, out="cca", method="cca").results[0]["test_correlation"] > 0.9999


@pytest.mark.parametrize("fault", ["heavy tail", "stray input", "stray target", "rounding"])
def test_ridge_finds_a_plain_line_whatever_the_columns(study, rng, fault):
    x = np.c_[rng.normal(size=(1000, 3)), rng.dirichlet(np.ones(5), 1000).sum(axis=1)]
    x[:, 0] = np.exp(3 * x[:, 0]) if fault == "heavy tail" else x[:, 0]
    y, new = 2 * x[:, :1], x[100:300].copy()
    x[3, 0], y[3] = (
        -9999 if fault == f"stray {part}" else v
        for part, v in (("input", x[3, 0]), ("target", y[3]))
    )
    new[:, 3] += 1e-7 * rng.normal(size=200)
    found = study("map", (x, y), method="ridge").model.predict(new)
    assert (
        np.mean((found - y[100:300]) ** 2) < (0.005 if "stray" in fault else 1e-8) * y[100:].var()
    )


@pytest.mark.parametrize("leverage", [0.0, 1.0])
def test_plain_minibatch_dcca_has_the_published_cost_alone(sensors, leverage):
    data = from_arrays(*sensors, paired=True, validation=True)
    s = CORRELATE.settings(layers=8, components=4, objective="sum", ridge=1e-6, leverage=leverage)
    tasks = walk([CORRELATE.plan(CORRELATE.resolve(s, data), data)])
    (model,) = (task.config.model for task in tasks if task.stage.name == "deep_cca")
    codes = [np.float32(view[:200, :4] - view[:200, :4].mean(axis=0)) for view in sensors]
    terms = jax.jit(lambda codes: model.loss([], codes, codes))(codes)
    assert terms.keys() - {"correlation"} == ({"leverage"} if leverage else set())
    # The canonical correlations are the cosines of the angles between the codes' spans.
    expected = np.cos(subspace_angles(*codes)).sum()
    assert terms["correlation"] == pytest.approx(4 - expected, abs=5e-3)
