"""Small-batch training and deep CCA, with compilation and validation counted."""

import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from absl import flags
from torch import nn

from experiments.benchmarks import peers
from experiments.benchmarks.harness import Data, Row, cold, compute, stage_of, timed
from experiments.benchmarks.peers import tensor
from sae_jax.data import Dataset, Split
from sae_jax.engine.tasks import Task
from sae_jax.ops.correlation import column_correlations, fit_cca, project
from sae_jax.settings import show
from sae_jax.studies import runner, study_named
from sae_jax.studies.runs import trials_of

_EPOCHS = flags.DEFINE_integer("epochs", 10, "Epochs of each small_batches row.")
CLASSIFY, CORRELATE = study_named("classify"), study_named("correlate")


def pixels(images: np.ndarray) -> torch.Tensor:
    return tensor(images.reshape(len(images), -1)) / 255


def labelled(split: Split, count: int | None = None) -> list[torch.Tensor]:
    return [pixels(split.x[:count]), tensor(split.y[:count]).long()]


def slides(data: Dataset, trial: str, **changes: Any) -> tuple[Any, Task]:
    """The settings and the plan of one row of the slides' table."""
    settings = CLASSIFY.resolve(
        trials_of(CLASSIFY, changes, "mohammadi", [trial])[0].settings, data
    )
    return settings, CLASSIFY.plan(settings, data)


def small_batches(data: Data) -> Iterator[Row]:
    mnist, epochs = data.mnist, _EPOCHS.value
    train, validation = labelled(mnist.train), labelled(mnist.validation)
    for layers in ((100,), (1000,), (1000, 1000, 1000)):
        s, plan = slides(mnist, "ann", layers=layers, epochs=epochs)
        ours, (fit,) = cold(functools.partial(compute, [stage_of(plan, "fine_tune")]))
        theirs, accuracy = timed(functools.partial(peers.mlp, train, validation, s))
        work = f"MLP {show(layers)}, {epochs} epochs at batch 10"
        yield Row(
            work, ours, "PyTorch", theirs, f"validation {fit.score:.2%} against {accuracy:.2%}"
        )
    s, plan = slides(mnist, "dae", pretrain_epochs=epochs)
    ours, (fit,) = cold(lambda: compute([stage_of(plan, "pretrain")]))
    theirs, loss = timed(lambda: peers.tied_autoencoder(train[0], s))
    work = f"Tied autoencoder, {epochs} epochs at batch 10"
    yield Row(work, ours, "PyTorch", theirs, f"loss {fit.loss:.2f} against {loss:.2f}")


def deep_cca(data: Data) -> Iterator[Row]:
    import lightning
    from cca_zoo.deep import DCCA

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    train, test = (
        [pixels(view) for view in split.views] for split in (data.halves.train, data.halves.test)
    )

    class Batches:
        """Whole batches by indexing, which is far quicker than a loader of single examples."""

        def __iter__(self) -> Iterator[dict[str, Any]]:
            for rows in torch.randperm(len(train[0])).split(1000):
                yield {"views": [view[rows] for view in train]}

    def encoder() -> nn.Module:
        return nn.Sequential(
            nn.Linear(392, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 50)
        )

    def peer() -> float:
        model = DCCA(50, [encoder(), encoder()], reg_covar=1e-4)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=10, logger=False, enable_checkpointing=False, **quiet
        )
        with warnings.catch_warnings(action="ignore"):
            trainer.fit(model, Batches())
        with torch.inference_mode():
            fitted, held_out = ([z.numpy() for z in model(views)] for views in (train, test))
        return float(column_correlations(*map(project, held_out, fit_cca(fitted, 50, 1e-4))).sum())

    def own() -> float:
        model, _ = runner.fit(CORRELATE, trials_of(CORRELATE, {}, "fast")[0].settings, data.halves)
        return CORRELATE.metric.score(*map(model.features, data.halves.test.views, (0, 1)))

    (ours, score), (theirs, peer_score) = cold(own), timed(peer)
    quality = f"test correlation {score:.2f} against {peer_score:.2f}"
    yield Row("DCCA, preset fast, with compilation", ours, "cca-zoo", theirs, quality)
