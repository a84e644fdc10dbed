"""The estimators beside scikit-learn's or a short script, on shapes that nothing was tuned on."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sklearn import cluster, kernel_ridge, linear_model, preprocessing

from experiments.benchmarks import linear_peers, peers, training_peers
from experiments.benchmarks.harness import Data, Row, cold, timed
from experiments.benchmarks.linear_peers import Map
from sae_jax.estimators import CCA, Mapper, PretrainedClassifier, SparseAutoencoder

_HELD_OUT = 1000
_RIDGES = np.logspace(4, -7, 24)
Views = list[np.ndarray]


def _row(
    work: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any], score: Callable
) -> Row:
    """Each side is a fit, which returns what `score` takes."""
    first, _ = cold(ours)
    (again, own), (seconds, found) = timed(ours), timed(theirs)
    quality = f"Score {score(own):.4f}, {score(found):.4f}; {first:.1f} s cold"
    return Row(work, again, peer, seconds, quality)


def _split(views: Views) -> tuple[Views, Views, str]:
    train, test = [v[:-_HELD_OUT] for v in views], [v[-_HELD_OUT:] for v in views]
    return train, test, f"{len(train[0]):,} x ({views[0].shape[1]:,}, {views[1].shape[1]:,})"


def _mixtures(rows: int, *widths: int) -> Views:
    """Noisy mixtures of eight shared factors."""
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    factors = normal((rows + _HELD_OUT, 8))
    return [factors @ normal((8, w)) + 3 * normal((len(factors), w)) for w in widths]


def _after(scaler: preprocessing.StandardScaler, function: Map) -> Map:
    return lambda rows: function(scaler.transform(rows))


def _regression(
    work: str, views: Views, ours: Mapper, peer: str, fit: Callable[[np.ndarray, np.ndarray], Map]
) -> Row:
    (x, y), (new, truth), shape = _split(views)

    def theirs() -> Map:
        scaler = preprocessing.StandardScaler()
        return _after(scaler, fit(scaler.fit_transform(x), y))

    def error(predict: Map) -> float:
        return float(np.mean((predict(new) - truth) ** 2))

    return _row(f"{work}, {shape}", lambda: ours.fit(x, y).predict, peer, theirs, error)


def _regressions(table: np.ndarray) -> Iterator[Row]:
    yield _regression(
        "Ridge",
        _mixtures(45_007, 401, 173),
        Mapper(method="ridge", ridge=1e-3),
        "Ridge",
        lambda x, y: linear_model.Ridge(1e-3 * len(x)).fit(x, y).predict,
    )
    for shape in ((1009, 20_011, 7), (307, 5003, 4001)):
        yield _regression(
            "Ridge, best of 24",
            _mixtures(*shape),
            Mapper(method="ridge"),
            "RidgeCV",
            lambda x, y: linear_model.RidgeCV(_RIDGES * len(x)).fit(x, y).predict,
        )
    views = [table[: 9001 + _HELD_OUT, part].copy() for part in (slice(201), slice(201, 374))]
    kernel = Mapper(method="kernel_ridge", ridge=3e-5, gamma=0.5)
    nystrom = functools.partial(linear_peers.nystrom_ridge, gamma=0.5, ridge=3e-5, landmarks=2048)
    yield _regression("Kernel ridge on 2,048 landmarks", views, kernel, "SciPy", nystrom)
    exact = kernel_ridge.KernelRidge(3e-5 * 9000, kernel="rbf", gamma=0.5 / 201)
    work = "Recipe: landmarks in place of the whole kernel"
    yield _regression(work, views, kernel, "KernelRidge", lambda x, y: exact.fit(x, y).predict)


def _correlation(views: Views, ridge: float) -> Row:
    train, test, shape = _split(views)

    def ours() -> list[Map]:
        model = CCA(method="cca", components=8, ridge=ridge).fit(*train).model_
        return [functools.partial(model.features, view=view) for view in (0, 1)]

    def theirs() -> list[Map]:
        scalers = [preprocessing.StandardScaler() for _ in train]
        scaled = [scaler.fit_transform(view) for scaler, view in zip(scalers, train, strict=True)]
        return list(map(_after, scalers, linear_peers.cca(scaled, 8, ridge), strict=True))

    score = functools.partial(linear_peers.total_correlation, views=test)
    return _row(f"Linear CCA, {shape}", ours, "SciPy", theirs, score)


def _classifier(x: np.ndarray, y: np.ndarray) -> Row:
    own = PretrainedClassifier(
        method="mlp", layers=(300, 70), epochs=5, batch_size=96, choose_epoch=False, linear=0.0
    )
    rows, labels = x[:20_011], y[:20_011]

    def theirs() -> Map:
        given = peers.tensor(rows), peers.tensor(labels).long()
        network = torch.inference_mode()(training_peers.relu_classifier(*given, own.settings_))
        return lambda new: peers.array(network(peers.tensor(new)).argmax(1))

    return _row(
        "MLP 300:70, 5 epochs of 20,011",
        lambda: own.fit(rows, labels).predict,
        peers.EAGER,
        theirs,
        lambda predict: np.mean(predict(x[-5000:]) == y[-5000:]),
    )


def _clusters(x: np.ndarray) -> Row:
    own = SparseAutoencoder(learner="kmeans", hidden=700, iterations=20)
    peer = cluster.KMeans(700, init="random", n_init=1, max_iter=20, tol=0)

    def ours() -> Map:
        own.fit(x[:45_000])
        return lambda rows: own.inverse_transform(own.transform(rows))

    def theirs() -> Map:
        peer.fit(x[:45_000])
        return lambda rows: peer.cluster_centers_[peer.predict(rows)]

    def distortion(rebuild: Map) -> float:
        return float(np.mean((rebuild(x[45_000:]) - x[45_000:]) ** 2))

    return _row("k-means, 45,000 x 75, K=700, 20 passes", ours, "KMeans", theirs, distortion)


def estimators(data: Data) -> Iterator[Row]:
    """Estimators, at their second fit."""
    x, y = data.mnist.train.x.reshape(50_000, -1) / np.float32(255), data.mnist.train.y
    # Ours scale a table's columns, so both sides get scaled ones, without the all but constant.
    table = preprocessing.StandardScaler().fit_transform(x[:, x.std(axis=0) > 0.15])
    yield _classifier(table, y)
    yield _clusters(table[:, 100:175].copy())
    yield from _regressions(table)
    yield _correlation([table[:, :201].copy(), table[:, 201:374].copy()], 1e-4)
    yield _correlation(_mixtures(1009, 20_011, 10_007), 1.0)
