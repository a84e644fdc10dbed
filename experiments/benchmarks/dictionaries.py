"""`learn` beside sparsify and SAELens, on shards that experiments.learn.activations.py wrote."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from absl import flags

from experiments.benchmarks.harness import Data, Row, cold, timed
from experiments.benchmarks.peers import DEVICE
from sae_jax.data import Dataset, Source
from sae_jax.engine.scheduler import compute
from sae_jax.ops.compiler import bfloat16_is_faster
from sae_jax.ops.scaling import shared_scaling
from sae_jax.storage import trees
from sae_jax.studies.learn.coder import Weights
from sae_jax.studies.learn.plan import training_tasks
from sae_jax.studies.learn.study import STUDY

HIDDEN, ACTIVE, BATCH, STEPS = 4096, 32, 1024, 500
_ALL = flags.DEFINE_bool("all_dictionaries", False, "Also GPT-2 and SAELens, for 8 more minutes.")


class Tuned(NamedTuple):
    """From validation rows; docs/learn.md lists what was tried."""

    sparsify_rate: float
    saelens_rate: float
    """Not tuned: it is the slower peer at any rate."""
    our_steps: int
    """About as many as our defaults need to reach sparsify's FVU."""


TUNED = {"gpt2": Tuned(0.003, 0.004, 290), "dinov2": Tuned(0.005, 0.005, 325)}


def ours(data: Dataset, steps: int) -> tuple[float, float]:
    """Seconds and test FVU. The time counts compiling, and reading the shards."""
    sizes = {"hidden": HIDDEN, "active": ACTIVE, "batch_size": BATCH, "iterations": steps}
    s = STUDY.resolve(STUDY.settings.of(sizes), data)
    sample, training = training_tasks(s, data)
    seconds, fit = cold(lambda: compute(training))
    weights = trees.plain(Weights(fit.params, compute(sample).scaling))
    coder = STUDY.restore(s, weights, data.schemas)
    return seconds, STUDY.metric.score(coder.rebuilt(data.test.x)[:, None], data.test.x[:, None])


def in_memory(data: Dataset) -> list[torch.Tensor]:
    """Training and test rows for the peers, centred and scaled beforehand."""
    rows = data.train.x
    scaling = shared_scaling(rows)
    return [torch.from_numpy(scaling.rows(x)).to(DEVICE) for x in (rows, data.test.x)]


def _trainers(tuned: Tuned, width: int) -> dict[str, Callable[..., Callable]]:
    import sae_lens

    from experiments.benchmarks import dictionary_peers as peers

    trainers = {
        "sparsify": functools.partial(
            peers.train_sparsify, hidden=HIDDEN, active=ACTIVE, rate=tuned.sparsify_rate
        )
    }
    if _ALL.value:
        config = sae_lens.TopKTrainingSAEConfig(
            d_in=width, d_sae=HIDDEN, k=ACTIVE, use_sparse_activations=DEVICE == "cpu"
        )
        trainers["SAELens"] = functools.partial(
            peers.train_saelens, config=config, rate=tuned.saelens_rate
        )
    return trainers


def dictionaries(data: Data) -> Iterator[Row]:
    """TopK dictionaries by `learn`, with compilation."""
    # Importing these peers takes seconds, and the other groups must run without them.
    from experiments.benchmarks import dictionary_peers as peers

    for name, tuned in TUNED.items():
        if name != "dinov2" and not _ALL.value:
            continue
        if not (data.folder and (data.folder / name).exists()):
            print(f"(no activations in {name}: left out)", file=sys.stderr)
            continue
        shards = STUDY.load(Source(str(data.folder / name)), None)
        rows, test = in_memory(shards)
        mine = {steps: ours(shards, steps) for steps in (STEPS, tuned.our_steps)}
        for peer, train in _trainers(tuned, rows.shape[1]).items():
            sizes = {"steps": STEPS, "batch_size": BATCH, "bfloat16": bfloat16_is_faster()}
            theirs, rebuild = timed(functools.partial(train, rows, **sizes))
            fvu = peers.unexplained(rebuild, test)
            for steps, (seconds, own) in mine.items():
                work = f"{name}, {STEPS} steps"
                work = work if steps == STEPS else f"Recipe: {name}, {steps} steps against {STEPS}"
                yield Row(work, seconds, peer, theirs, f"FVU {own:.4f}, {fvu:.4f}")
