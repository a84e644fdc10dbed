"""`learn` beside sparsify, on shards that `harvest` wrote."""

import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from absl import flags

from experiments.benchmarks.harness import Data, Row, cold, timed
from experiments.benchmarks.peers import DEVICE
from sae_jax.data import Dataset, SelectedArray, Source, Split
from sae_jax.engine.scheduler import compute
from sae_jax.kernels.compiler import bfloat16_is_faster
from sae_jax.models.autoencoder import Params
from sae_jax.ops.scaling import shared_scaling
from sae_jax.optimize.process import Fit
from sae_jax.storage import trees
from sae_jax.studies.learn.coder import CoderWeights
from sae_jax.studies.learn.plan import TrainingSample, training_tasks
from sae_jax.studies.learn.settings import LearnSettings
from sae_jax.studies.learn.study import STUDY

ACTIVE, BATCH = 32, 1024
_ALL = flags.DEFINE_bool("all_dictionaries", False, "Every case, for 8 more minutes.")


class Case(NamedTuple):
    """The last four were chosen on validation rows; docs/learn.md lists what was tried."""

    model: str
    hidden: int
    steps: int
    optimizer: str
    rate: float
    decay: float
    our_steps: int
    """About as many as our defaults need to reach sparsify's FVU."""


CASES = [
    Case("dinov2", 2048, 1500, "adam", 0.004, 0.5, 620),
    Case("dinov2", 8192, 400, "adam", 0.007, 0.2, 290),
    Case("gpt2", 2048, 500, "adam", 0.004, 0.5, 270),
    Case("gpt2", 8192, 300, "adam", 0.004, 0.5, 128),
]


TRANSCODERS = [
    Case("distilgpt2-mlp", 2048, 500, "adam", 0.007, 0.5, 245),
    Case("smollm2-mlp", 2048, 500, "adam", 0.007, 0.5, 345),
]


def fvu_on_test(s: LearnSettings, data: Dataset, sample: TrainingSample, fit: Fit[Params]) -> float:
    weights = trees.plain(CoderWeights(fit.params, sample.scaling, target=sample.target))
    rebuilt = STUDY.restore(s, weights, data.schemas).rebuilt(data.test.x)
    return STUDY.metric.score(rebuilt[:, None], data.test.arrays[-1][:, None])


def ours(data: Dataset, hidden: int, steps: int) -> tuple[float, float]:
    """Seconds and test FVU. The time counts compiling, and reading the shards."""
    sizes = {"hidden": hidden, "active": ACTIVE, "batch_size": BATCH, "iterations": steps}
    s = STUDY.resolve(STUDY.settings.of(sizes), data)
    sample, training = training_tasks(s, data)
    seconds, fit = cold(lambda: compute(training))
    return seconds, fvu_on_test(s, data, compute(sample), fit)


def in_memory(data: Dataset, held_out: Split) -> list[list[torch.Tensor]]:
    """Each view's training rows, and then its held-out ones, centred and scaled for the peer."""
    scalings = [*map(shared_scaling, data.train.arrays)]
    return [
        [
            torch.from_numpy(own.rows(x)).to(DEVICE)
            for own, x in zip(scalings, split.arrays, strict=True)
        ]
        for split in (data.train, held_out)
    ]


def shards_of(folder: Path) -> Dataset:
    """A harvest of two hooks is a transcoder's."""
    hooks = json.loads((folder / "harvest.json").read_text())["hook"]
    return STUDY.load(Source(*(SelectedArray(folder, hook) for hook in hooks)), None)


def dictionaries(data: Data) -> Iterator[Row]:
    """TopK dictionaries by `learn`, with compilation."""
    return _rows(data, CASES)


def transcoders(data: Data) -> Iterator[Row]:
    """TopK skip transcoders by `learn`, with compilation."""
    return _rows(data, TRANSCODERS)


def _rows(data: Data, cases: list[Case]) -> Iterator[Row]:
    # Importing these peers takes seconds, and the other groups must run without them.
    from experiments.benchmarks import dictionary_peers as peers

    for model, hidden, steps, optimizer, rate, decay, our_steps in cases[
        : None if _ALL.value else 1
    ]:
        if not (data.folder and (data.folder / model).exists()):
            print(f"(no activations in {model}: left out)", file=sys.stderr)
            continue
        shards = shards_of(data.folder / model)
        rows, test = in_memory(shards, shards.test)
        sizes = {"hidden": hidden, "active": ACTIVE, "steps": steps, "batch_size": BATCH}
        recipe = {"optimizer": optimizer, "rate": rate, "decay": decay}
        train = functools.partial(peers.train_sparsify, *rows, **sizes, **recipe)
        theirs, rebuild = timed(functools.partial(train, bfloat16=bfloat16_is_faster()))
        fvu, name = peers.unexplained(rebuild, *test), f"{model}, {hidden:,} units"
        works = {
            steps: f"{name}, {steps:,} steps",
            our_steps: f"Recipe: {name}, {our_steps:,} steps against {steps:,}",
        }
        for count, work in works.items():
            seconds, own = ours(shards, hidden, count)
            yield Row(work, seconds, "sparsify", theirs, f"FVU {own:.4f}, {fvu:.4f}")
