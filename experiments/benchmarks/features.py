"""Extraction and the SVM."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sklearn.svm import SVC

from experiments.benchmarks import extraction_peers, linear_peers, peers
from experiments.benchmarks.harness import (
    Data,
    Row,
    cold,
    compute,
    fastest,
    product_rate,
    timed,
)
from experiments.benchmarks.peers import tensor
from sae_jax.engine.tasks import Task
from sae_jax.estimators import SVM
from sae_jax.kernels.compiler import on_cpu
from sae_jax.models.extraction import FeatureExtractor
from sae_jax.ops.random import keys
from sae_jax.ops.scaling import fit_scaling, pixel_scaling
from sae_jax.studies.features import filters
from sae_jax.studies.features.study import STUDY
from sae_jax.studies.holdout import training_data
from sae_jax.studies.runs import expand_trials


def settings(data: Data, preset: str, **changes: Any) -> Any:
    return STUDY.resolve(expand_trials(STUDY, changes, preset)[0].settings, data.cifar)


def filters_task(s: Any, data: Data) -> Task:
    return filters.layer_tasks(s, training_data(s, data.cifar))[0]


def patches(s: Any, data: Data) -> np.ndarray:
    return compute([filters.sample_task(s, training_data(s, data.cifar))])[0].patches


def start_of(s: Any, x: Any) -> dict[str, Any]:
    return filters.learner_of(s).build().init(keys(s.seed)[0], x)


def extraction_of(s: Any, data: Data) -> FeatureExtractor:
    layers = compute(filters.layer_tasks(s, training_data(s, data.cifar)))
    extractor = filters.extractor_of(s, data.cifar.schemas[0].shape)
    return FeatureExtractor(extractor, pixel_scaling(0, 255), [layer.filters for layer in layers])


@torch.inference_mode()
def _in_tiles(extract: extraction_peers.Extract, tile: int, images: np.ndarray) -> np.ndarray:
    return peers.array(torch.cat([*map(extract, tensor(images).split(tile))]))


def _extraction(work: str, s: Any, data: Data, count: int, *makers: Callable) -> Row:
    """Against the fastest peer over routes and tiles, eager or compiled, at our precision."""
    own, images = extraction_of(s, data), data.cifar.train.x[: count if on_cpu() else 49_152]
    dtype = "float32" if s.precision == "full" else "bfloat16"
    routes = [make(s, own.filters, getattr(torch, dtype)) for make in makers]
    tiles, sample = (
        ((1, 4, 16), images[: count // 16]) if on_cpu() else ((128, 1024), images[:4096])
    )
    eager = {
        (route, tile): functools.partial(_in_tiles, route, tile)
        for route, tile in itertools.product(routes, tiles)
    }
    route, tile = fastest(eager, sample)
    ways = {f"PyTorch, tiles of {size}": eager[route, size] for size in tiles}
    torch.compiler.reset()
    compiled = functools.partial(_in_tiles, torch.compile(route, dynamic=False), tile)
    compiled(sample)
    ways[f"`torch.compile`, tiles of {tile}"] = compiled
    # A short sample ranks these badly, so each does all the work.
    runs = {name: timed(functools.partial(way, images)) for name, way in ways.items()}
    peer, (theirs, expected) = min(runs.items(), key=lambda run: run[1][0])
    own.extract(sample)
    ours, found = timed(functools.partial(own.extract, images))
    widths = filters.patch_widths(s, images.shape[1:])
    flops = 2 * np.dot(own.extractor.activations(images.shape[1:]), widths) * len(images)
    gap = np.abs(found - expected).mean() / expected.mean()
    quality = (
        f"The filters' products alone run at {flops / ours / product_rate(dtype):.0%} of the "
        f"{dtype} rate; results {gap:.1%} apart"
    )
    return Row(f"{work}, {len(images):,} images", ours, peer, theirs, quality)


def convolve_and_pool(data: Data) -> Iterator[Row]:
    """Extraction, once compiled."""
    short = {"solver": "adam", "iterations": 20, "patches": 10_000}
    one, two = extraction_peers.one_layer, extraction_peers.two_layers
    convolving = functools.partial(one, convolve=True)
    for work, preset, count, makers in (
        ("K=200, gray", "ramesh", 8192, [one]),
        ("K=1,600, colour", "coates", 1024, [one, convolving]),
        ("Two layers of `fast`", "fast", 2048, [two]),
        ("Two layers of `best`", "best", 256, [two]),
    ):
        changes = short | ({"iterations": (20, 0)} if two in makers else {})
        yield _extraction(work, settings(data, preset, **changes), data, count, *makers)


def _kernel_svm(data: Data) -> Row:
    x, y = data.mnist.train.x.reshape(50_000, -1) / np.float32(255), data.mnist.train.y
    train, new = slice(12_000), slice(-3000, None)
    own = SVM(classifier="rbf", svm_c=10.0, gamma=1.0, folds=0, standardise=False)
    gamma = float(1 / x[train].var(axis=0).sum())
    peer = SVC(C=10.0, gamma=gamma, cache_size=2000)
    first, _ = cold(fit := lambda: own.fit(x[train], y[train]))
    (ours, _), (theirs, _) = timed(fit), timed(lambda: peer.fit(x[train], y[train]))
    scores = [f"{model.score(x[new], y[new]):.2%}" for model in (own, peer)]
    quality = f"Accuracy {', '.join(scores)}; {first:.1f} s cold"
    return Row("RBF SVM, 12,000 x 784", ours, "SVC", theirs, quality)


def svm(data: Data) -> Iterator[Row]:
    """SVMs, at their second fit."""
    yield _kernel_svm(data)
    s, c = settings(data, "ramesh", solver="adam"), 0.01
    x = extraction_of(s, data).extract(data.cifar.train.x[:20_000])
    fit_scaling(x).rows(x, out=x)
    y = data.cifar.train.y[:20_000]

    def objective(kernel: np.ndarray, bias: np.ndarray) -> float:
        slack = np.maximum(1 - (2 * np.eye(10)[y] - 1) * (np.float64(x) @ kernel + bias), 0)
        return float(0.5 * ((kernel**2).sum() + (bias**2).sum()) + c * (slack**2).sum())

    first, _ = cold(fit := lambda: SVM(svm_c=c, folds=0, standardise=False).fit(x, y))
    ours, model = timed(fit, 2)
    bias = model.decision_function(np.zeros((1, x.shape[1])))
    least = objective(model.decision_function(np.eye(x.shape[1])) - bias, bias)
    # `LinearSVC` takes minutes over this.
    theirs, peer = timed(lambda: linear_peers.squared_hinge(x, y, c, least * (1 + 1e-6)), 2)
    quality = f"Objective {least:.2f}, {objective(peer[:-1], peer[-1]):.2f}; {first:.1f} s cold"
    yield Row("Linear SVM, 20,000 x 800", ours, "Preconditioned L-BFGS in SciPy", theirs, quality)
