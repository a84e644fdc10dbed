"""Each learner beside the same algorithm in PyTorch, from the same start."""

import functools
from collections.abc import Iterator

import jax
import torch

import sae_jax
from experiments.benchmarks import features, learner_peers, peers
from experiments.benchmarks.harness import (
    Data,
    Row,
    cold,
    compute,
    fastest,
    timed,
    with_inputs_ready,
)
from sae_jax.kernels.compiler import OptimizationLevel, compile_program, on_cpu
from sae_jax.models import learning
from sae_jax.models.learners import LEARNERS
from sae_jax.studies.features import filters

_ODD_SHAPE = {"patch_size": 7, "patches": 30_011, "hidden": 333, "solver": "adam"}
_NAMES = ("denoising_ae", "kmeans", "l1_ae", "omp", "rbm", "sparse_ae", "topk_ae")


def sparse_autoencoder(data: Data) -> Iterator[Row]:
    """Ramesh's sparse autoencoder, with compilation."""
    s = features.settings(data, "ramesh", iterations=200)
    x = features.patches(s, data)
    start, peer_x = features.start_of(s, x), peers.tensor(x)
    runs = {
        label: timed(functools.partial(peers.sparse_lbfgs, start, peer_x, s, compiled=compiled))
        for label, compiled in (("PyTorch", False), ("`torch.compile`", True))
    }
    peer = min(runs, key=lambda label: runs[label][0])
    theirs, peer_cost = runs[peer]
    quick = features.settings(data, "ramesh", solver="adam", iterations=600)
    for work, own in (("200 L-BFGS iterations", s), ("Recipe: 600 Adam steps", quick)):
        tasks = with_inputs_ready([features.filters_task(own, data)])
        ours, (learnt,) = cold(functools.partial(compute, tasks))
        penalties = {"rho": s.rho, "beta": s.beta, "weight_decay": s.weight_decay}
        cost = sae_jax.sparse_cost(learnt.filters.params, x, **penalties)
        yield Row(work, ours, f"{peer}, L-BFGS", theirs, f"Cost {cost:.4f}, {peer_cost:.4f}")


def _row(data: Data, name: str) -> Row:
    is_lloyd = "lloyd" in LEARNERS[name].solvers
    iterations = 40 if is_lloyd else 600
    s = features.settings(data, "coates", **_ODD_SHAPE, learner=name, iterations=iterations)
    x, config = jax.device_put(features.patches(s, data)), filters.layer_learner_config(s)
    optimization = OptimizationLevel.TRAINING if on_cpu() else OptimizationLevel.FULL
    learn = compile_program(
        lambda x: learning.learn(config, x).run().params, optimization=optimization
    )
    first, _ = cold(lambda: learn(x))
    ours, own = timed(lambda: learn(x))
    given = features.start_of(s, x), peers.tensor(x)
    train = functools.partial(learner_peers.by_lloyd if is_lloyd else learner_peers.by_adam, *given)
    ways = {label: functools.partial(train, compiled=flag) for label, flag in peers.WAYS.items()}
    if name == "kmeans" and on_cpu():
        ways["KMeans"] = functools.partial(learner_peers.by_scikit_learn, *given)
    torch.compiler.reset()
    peer = fastest(ways, s.replace(iterations=iterations // 10))
    theirs, found = timed(lambda: ways[peer](s))
    found = config.learner.build().constrain(jax.tree.map(peers.array, found))
    measure = compile_program(lambda params, x: learning.code_metrics(config, params, x).cost)
    quality = f"Cost {measure(own, x):.3f}, {measure(found, x):.3f}; {first:.1f} s cold"
    length = "passes" if is_lloyd else "steps"
    return Row(f"`{name}`, {iterations} {length}", ours, peer, theirs, quality)


def learners(data: Data) -> Iterator[Row]:
    """Learners with 333 units on 30,011 x 147, once compiled."""
    for name in _NAMES:
        yield _row(data, name)
