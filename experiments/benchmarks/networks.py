"""Small-batch training and deep CCA, with compilation and validation counted."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import threadpoolctl
import torch
from torch import Tensor, nn

from experiments.benchmarks import linear_peers, peers, training_peers
from experiments.benchmarks.harness import Data, Row, cold, compute, stage_of, timed
from experiments.benchmarks.peers import tensor
from sae_jax.data import Dataset, Split
from sae_jax.engine.tasks import Task
from sae_jax.settings import show
from sae_jax.studies import runner, study_named
from sae_jax.studies.runs import expand_trials
from sae_jax.studies.study import AnyStudy

_CHECKED_ROWS = 4096
CLASSIFY, CORRELATE = study_named("classify"), study_named("correlate")


def pixels(images: np.ndarray) -> torch.Tensor:
    return tensor(images.reshape(len(images), -1)) / 255


def labelled(split: Split, count: int | None = None) -> list[torch.Tensor]:
    return [pixels(split.x[:count]), tensor(split.y[:count]).long()]


def slides(data: Dataset, trial: str, **changes: Any) -> tuple[Any, Task]:
    """The settings and the plan of one row of the slides' table."""
    settings = CLASSIFY.resolve(
        expand_trials(CLASSIFY, changes, "mohammadi", [trial])[0].settings, data
    )
    return settings, CLASSIFY.plan(settings, data)


def small_batches(data: Data) -> Iterator[Row]:
    """SGD at batch 10, with compilation."""
    mnist, validation = data.mnist, labelled(data.mnist.validation)
    for layers, rows, epochs in (
        ((100,), 50_000, 3),
        ((1000,), 50_000, 1),
        ((1000,) * 3, 15_000, 1),
    ):
        s, plan = slides(mnist, "ann", layers=layers, epochs=epochs, train_size=rows)
        ours, (fit,) = cold(functools.partial(compute, [stage_of(plan, "fine_tune")]))
        given = labelled(mnist.train, rows), validation, s, [s.learning_rate]
        theirs, (accuracy,) = timed(functools.partial(training_peers.mlps, *given))
        work = f"MLP {show(layers)}, {epochs * rows // s.batch_size:,} steps"
        yield Row(work, ours, peers.EAGER, theirs, f"Validation {fit.score:.2%}, {accuracy:.2%}")
    s, plan = slides(mnist, "dae", pretrain_epochs=1, train_size=30_000)
    x = pixels(mnist.train.x[:30_000])
    ours, (fit,) = cold(lambda: compute([stage_of(plan, "pretrain")]))
    theirs, loss = timed(lambda: training_peers.tied_autoencoder(x, s))
    quality = f"Loss {fit.loss:.2f}, {loss:.2f}"
    yield Row("Tied autoencoder, 3,000 steps", ours, peers.EAGER, theirs, quality)


@torch.inference_mode()
def _codes(encoders: nn.Module, views: Sequence[Tensor], rows: int | None) -> list[np.ndarray]:
    return [
        peers.array(torch.cat([encoder(part) for part in view[:rows].split(2048)]))
        for encoder, view in zip(encoders.children(), views, strict=True)
    ]


def _test_score(study: AnyStudy, settings: Any, data: Dataset) -> float:
    model, result = runner.fit(study, settings, data)
    return study.metric.score(*study.score(model.predictor, result, data)[1:])


def deep_cca(data: Data) -> Iterator[Row]:
    """Deep CCA on MNIST halves, with compilation."""
    from cca_zoo.deep.objectives import CCALoss

    halves = data.halves
    usual = {"layers": (448, 448), "epochs": 8, "batch_size": 500, "learning_rate": 0.006}
    s = CORRELATE.resolve(CORRELATE.settings.of(usual | {"leverage": 0.0}), halves)
    train, validation, test = (
        [pixels(view) for view in split.arrays]
        for split in (halves.train, halves.validation, halves.test)
    )

    def held_out(encoders: nn.Module, views: Sequence[Tensor], rows: int | None) -> float:
        maps = linear_peers.cca(_codes(encoders, train, rows), s.components, s.ridge)
        return linear_peers.total_correlation(maps, _codes(encoders, views, rows))

    def peer() -> float:
        # NumPy's idle threads would spin on the cores that PyTorch needs.
        with threadpoolctl.threadpool_limits(1, "blas"):
            check = functools.partial(held_out, views=validation, rows=_CHECKED_ROWS)
            return held_out(training_peers.deep_cca(train, s, CCALoss(s.ridge), check), test, None)

    theirs, peer_score = timed(peer)
    works = {
        f"{show(s.layers)}, {s.epochs} epochs at batch {s.batch_size}": s,
        "Recipe: `--method=dcca`": CORRELATE.settings.of({"method": "dcca"}),
    }
    for work, settings in works.items():
        ours, score = cold(functools.partial(_test_score, CORRELATE, settings, halves))
        yield Row(work, ours, "cca-zoo", theirs, f"Test correlation {score:.2f}, {peer_score:.2f}")


def perceptrons(data: Data) -> Iterator[Row]:
    """The networks of `classify` and `map` on MNIST, with compilation."""
    # More epochs do not raise this network's validation score in either task.
    usual = {"method": "mlp", "layers": (512, 512), "batch_size": 128, "epochs": 8}
    for study, dataset, train in (
        (CLASSIFY, data.mnist, training_peers.relu_classifier),
        (study_named("map"), data.halves, training_peers.relu_mapper),
    ):
        s = study.resolve(study.settings.of(usual), dataset)
        is_map, test = study is not CLASSIFY, dataset.test
        given = [*map(pixels, dataset.train.arrays)] if is_map else labelled(dataset.train)
        theirs, network = timed(functools.partial(train, *given, s))
        outputs = peers.array(network(pixels(test.x)).detach())
        peer_score = study.metric.score(outputs, peers.array(pixels(test.y)) if is_map else test.y)
        works = {
            f"`{study.name}`, {show(s.layers)}, {s.epochs} epochs": s,
            f"Recipe: `{study.name} --method=mlp`": study.settings.of({"method": "mlp"}),
        }
        for work, settings in works.items():
            ours, score = cold(functools.partial(_test_score, study, settings, dataset))
            quality = f"Test {study.metric.name} {score:.4f}, {peer_score:.4f}"
            yield Row(work, ours, peers.EAGER, theirs, quality)
