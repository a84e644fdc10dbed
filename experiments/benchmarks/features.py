"""The sparse autoencoder, convolve and pool, and the SVM."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from sklearn.svm import LinearSVC

from experiments.benchmarks import peers
from experiments.benchmarks.harness import (
    Data,
    Row,
    cold,
    compute,
    product_rate,
    timed,
    warm,
)
from experiments.benchmarks.peers import tensor
from sae_jax.engine.tasks import Task
from sae_jax.estimators import SVM
from sae_jax.models.extraction import Extraction
from sae_jax.ops.compiler import on_cpu
from sae_jax.ops.random import keys
from sae_jax.ops.scaling import between, fit_scaling
from sae_jax.studies.features import filters
from sae_jax.studies.features.study import STUDY
from sae_jax.studies.holdout import whole_part
from sae_jax.studies.runs import trials_of


def settings(data: Data, preset: str, **changes: Any) -> Any:
    return STUDY.resolve(trials_of(STUDY, changes, preset)[0].settings, data.cifar)


def filters_task(s: Any, data: Data) -> Task:
    return filters.filters_tasks(s, whole_part(s, data.cifar))[0]


def patches(s: Any, data: Data) -> np.ndarray:
    return compute([filters.sample_task(s, whole_part(s, data.cifar))])[0].patches


def start_of(s: Any, x: Any) -> dict[str, Any]:
    return filters.learner_of(s).build().init(keys(s.seed)[0], x)


def extraction_of(s: Any, data: Data) -> Extraction:
    learnt = compute([filters_task(s, data)])[0]
    return Extraction(filters.extractor_of(s, (32, 32, 3)), between(0, 255), [learnt.filters])


def convolve_and_pool(data: Data) -> Iterator[Row]:
    for preset, name, count in (("ramesh", "K=200 gray", 16_384), ("coates", "K=1600 RGB", 2048)):
        s = settings(data, preset, solver="adam", iterations=50, patches=20_000)
        own = extraction_of(s, data)
        deviation, (mean, whitening), params = own.filters
        weights = params["encoder"] | {"deviation": deviation, "mean": mean, "whitening": whitening}
        images = data.cifar.train.x[: count if on_cpu() else 50_000]
        peer = functools.partial(peers.convolve_and_pool, s, jax.tree.map(tensor, weights))
        routes = ["unfold", *(["conv2d"] if s.normalise == "standardise" else [])]
        tiles = (1, 2, 4, 16) if on_cpu() else (128, 1024)
        sample = tensor(images[: count // 32 if on_cpu() else 4096])
        best = min(
            itertools.product(routes, tiles, (torch.float32, torch.bfloat16)),
            key=lambda options: warm(functools.partial(peer, sample, *options))[0],
        )
        theirs, expected = timed(lambda p=peer, i=images, b=best: p(tensor(i), *b).cpu().numpy(), 2)
        ours, found = warm(functools.partial(own.extract, images))
        flops = (
            2
            * math.prod(own.extractor.convolution.grid(images.shape[1:]))
            * weights["kernel"].size
            * len(images)
        )
        dtype = "float32" if s.precision == "full" else "bfloat16"
        shares = [
            f"{flops / ours / product_rate(d):.0%} of the {d} rate"
            for d in {dtype: 0, "float32": 0}
        ]
        gap = np.abs(found - expected).mean() / expected.mean()
        quality = (
            f"{len(images) / ours:,.0f} images/s, {', '.join(shares)}; results {gap:.1%} apart"
        )
        label = f"PyTorch ({best[0]}, tiles of {best[1]}, {str(best[2])[6:]})"
        yield Row(f"Convolve and pool, {name}", ours, label, theirs, quality)


def svm(data: Data) -> Iterator[Row]:
    s, c = settings(data, "ramesh", solver="adam"), 0.01
    x = extraction_of(s, data).extract(data.cifar.train.x[:20_000])
    fit_scaling(x).rows(x, out=x)
    y = data.cifar.train.y[:20_000]

    def objective(model: Any) -> float:
        bias = model.decision_function(np.zeros((1, x.shape[1])))
        kernel = model.decision_function(np.eye(x.shape[1])) - bias
        slack = np.maximum(1 - (2 * np.eye(10)[y] - 1) * (np.float64(x) @ kernel + bias), 0)
        return float(0.5 * ((kernel**2).sum() + (bias**2).sum()) + c * (slack**2).sum())

    first, _ = cold(fit := lambda: SVM(svm_c=c, folds=0, standardise=False).fit(x, y))
    ours, model = timed(fit, 2)
    theirs, peer = timed(lambda: LinearSVC(C=c).fit(x, y))
    quality = f"objective {objective(model):.4f} against {objective(peer):.4f}; {first:.1f} s cold"
    yield Row("Linear SVM, 20,000 x 800", ours, "LinearSVC", theirs, quality)
