"""The estimators beside scikit-learn's, warm and cold, on shapes that nothing was tuned on."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from sklearn import (
    cluster,
    cross_decomposition,
    kernel_ridge,
    linear_model,
    neural_network,
    preprocessing,
    svm,
)

from experiments.benchmarks.harness import Data, Row, cold, timed
from sae_jax import estimators
from sae_jax.ops.correlation import column_correlations


def _row(work: str, ours: Any, peer: Any, fit_on: tuple, score: Callable[[Any], float]) -> Row:
    first, _ = cold(functools.partial(ours.fit, *fit_on))
    again, _ = timed(functools.partial(ours.fit, *fit_on))
    with warnings.catch_warnings(action="ignore"):
        theirs, _ = timed(functools.partial(peer.fit, *fit_on))
    quality = f"score {score(ours):.4f} against {score(peer):.4f}; {first:.1f} s cold"
    return Row(work, again, type(peer).__name__, theirs, quality)


def scikit_learn(data: Data) -> Iterator[Row]:
    x, y = data.mnist.train.x.reshape(50_000, -1) / np.float32(255), data.mnist.train.y
    # Ours scale a table's columns, so both sides get scaled ones, without the all but constant.
    table = preprocessing.StandardScaler().fit_transform(x[:, x.std(axis=0) > 0.15])
    held_out, views = slice(45_000, None), (table[:, :201].copy(), table[:, 201:374].copy())

    def accuracy(model: Any) -> float:
        return model.score(x[held_out], y[held_out])

    def squared_error(model: Any) -> float:
        return np.mean((model.predict(views[0][held_out]) - views[1][held_out]) ** 2)

    def correlation(model: Any) -> float:
        return column_correlations(*model.transform(*(view[held_out] for view in views))).sum()

    def distortion(model: Any) -> float:
        codes = model.transform(table[held_out, 100:175])
        rebuilt = (
            model.cluster_centers_[codes.argmin(axis=1)]
            if isinstance(model, cluster.KMeans)
            else model.inverse_transform(codes)
        )
        return np.mean((rebuilt - table[held_out, 100:175]) ** 2)

    def pairs(count: int) -> tuple:
        return tuple(view[:count] for view in views)

    once: dict[str, Any] = {"folds": 0, "standardise": False}
    for rows, columns in ((701, slice(None)), (30_011, slice(300, 337))):
        yield _row(
            f"Linear SVM, {rows:,} x {x[:, columns].shape[1]}",
            estimators.SVM(svm_c=0.1, **once),
            svm.LinearSVC(C=0.1),
            (x[:rows, columns], y[:rows]),
            lambda model, columns=columns: model.score(x[held_out, columns], y[held_out]),
        )
    yield _row(
        "RBF SVM, 15,013 x 784",
        estimators.SVM(classifier="rbf", svm_c=10.0, gamma=1.0, **once),
        svm.SVC(C=10),
        (x[:15_013], y[:15_013]),
        accuracy,
    )
    yield _row(
        "Polynomial SVM, 15,013 x 784",
        estimators.SVM(classifier="poly", svm_c=10.0, gamma=1.0, **once),
        svm.SVC(C=10, kernel="poly", coef0=1),
        (x[:15_013], y[:15_013]),
        accuracy,
    )
    yield _row(
        "MLP 300:70, 5 epochs of 20,011",
        estimators.PretrainedClassifier(
            method="mlp", layers=(300, 70), epochs=5, batch_size=96, choose_epoch=False
        ),
        neural_network.MLPClassifier((300, 70), max_iter=5, batch_size=96),
        (x[:20_011], y[:20_011]),
        accuracy,
    )
    yield _row(
        "k-means, 45,000 x 75, K=700, 20 passes",
        estimators.SparseAutoencoder(learner="kmeans", hidden=700, iterations=20),
        cluster.KMeans(700, init="random", n_init=1, max_iter=20, tol=0),
        (table[:45_000, 100:175].copy(),),
        distortion,
    )
    yield _row(
        "Linear CCA, 9,001 x (201, 173), 10 components",
        estimators.CCA(method="cca", components=10),
        cross_decomposition.CCA(10),
        pairs(9001),
        correlation,
    )
    yield _row(
        "Ridge, 45,000 x 201 to 173",
        estimators.Mapper(method="ridge", ridge=1e-3),
        linear_model.Ridge(45.0),
        pairs(45_000),
        squared_error,
    )
    yield _row(
        "Kernel ridge, 9,001 x 201 to 173",
        estimators.Mapper(method="kernel_ridge", ridge=3e-5, gamma=0.5),
        kernel_ridge.KernelRidge(0.27, kernel="rbf", gamma=0.5 / 201),
        pairs(9001),
        squared_error,
    )
