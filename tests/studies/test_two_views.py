import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge

import sae_jax
from sae_jax.data import Dataset, Split, from_arrays
from sae_jax.studies import STUDIES, runner


@pytest.fixture
def sensors(rng):
    """Two views of three causes, related in a way that no linear method sees in full."""
    causes = rng.uniform(-2, 2, size=(1500, 3))
    x = causes @ rng.normal(size=(3, 6)) + 0.05 * rng.normal(size=(1500, 6))
    y = np.c_[causes[:, 0], causes[:, 1:] ** 2] @ rng.normal(size=(3, 4))
    return x, y + 0.05 * rng.normal(size=(1500, 4))


def test_nonlinear_methods_beat_linear_cca(run, save, sensors):
    flags = (
        f"--data={save('data', x=sensors[0], y=sensors[1])} --components=3 --layers=32 --epochs=100"
    )
    finished = run(
        f"correlate {flags} --landmarks=200 --learning_rate=0.01 --scan=method=cca,kcca,dcca"
    )
    linear, kernel, deep = finished.column("test_correlation")
    assert linear < 1.4 < 2.7 < min(kernel, deep) <= 3
    assert (
        run(f"correlate {flags} --solver=lbfgs --objective=sum --outputs=4", "lbfgs").column(
            "test_correlation"
        )[0]
        > 2.7
    )


def test_scores_are_held_out(run, save, rng):
    data = save("noise", x=rng.normal(size=(300, 40)), y=rng.normal(size=(300, 30)))
    assert (
        abs(
            run(f"correlate --data={data} --method=cca --components=20").column("test_correlation")[
                0
            ]
        )
        < 2
    )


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
    settings = STUDIES["map"].settings(method=method, ridge=0.01, gamma=1.0)
    found = runner.fit(STUDIES["map"], settings, data)[0].predict(x)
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
def test_no_stage_trains_on_a_pairing_beyond_the_limit(digits, rng, method, all_pairs):
    left, right = np.split(digits[0][..., None], 2, axis=2)
    settings = STUDIES["map"].settings(
        method=method, labelled=100, layers=(12, 8), epochs=3, pretrain_epochs=1,
        correlation_steps=5, correlate_all_pairs=all_pairs,
    )  # fmt: skip

    def predictions(order):
        held_out = Split(left[1500:], right[1500:])
        data = Dataset(Split(left[:1500], right[order]), held_out, held_out)
        return runner.fit(STUDIES["map"], settings, data)[0].predict(left)

    scrambled = np.r_[:100, 100 + rng.permutation(1400)]
    assert np.array_equal(predictions(np.r_[:1500]), predictions(scrambled)) != all_pairs


def test_a_blend_lies_between_its_parts(sensors):
    data = from_arrays(sensors[0][:300], sensors[1][:300], paired=True, validation=True)
    base = STUDIES["map"].settings(layers=8, epochs=2, gamma=1.0)
    network, kernel, blend = (
        runner.fit(STUDIES["map"], base.replace(**change), data)[0].predict(sensors[0])
        for change in ({}, {"method": "kernel_ridge"}, {"blend": 0.25})
    )
    np.testing.assert_allclose(blend, 0.75 * network + 0.25 * kernel, atol=1e-4)


def test_networks_beat_ridge_on_image_halves(run, digits):
    flags = "--layers=64 --epochs=40 --learning_rate=0.01 --pretrain_epochs=5 --warp=0.2 --report"
    finished = run(f"map {flags} --scan=method=mean,ridge,mlp,ae")
    mean, ridge, *networks = finished.column("test_mse")
    assert max(networks) < ridge < mean
    assert (finished.path / "figures" / "predictions.png").exists()
    predicted = sae_jax.load(finished.path).predict(digits[0][:5, :, :4])
    assert predicted.shape == (5, 8, 4, 1)
    assert 0 <= predicted.min() < predicted.max() <= 1
