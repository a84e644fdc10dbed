"""Each learner beside the same algorithm in PyTorch, from the same start, on an odd shape."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import torch
from torch import Tensor
from torch.nn import functional

from experiments.benchmarks import features, peers
from experiments.benchmarks.harness import Data, Row, cold, timed
from sae_jax.models import learning
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.compiler import compile_program
from sae_jax.studies.features import filters

_SHAPE = {"patch_size": 7, "patches": 30_011, "hidden": 333, "solver": "adam"}


def _tied_cost(p: list[Tensor], s: Any, x: Tensor) -> Tensor:
    kernel, inputs = p[0], x
    if s.learner == "denoising_ae":
        inputs = x * (torch.rand_like(x) >= s.corruption) / (1 - s.corruption)
    else:
        kernel = functional.normalize(kernel, dim=0)
    codes = torch.addmm(p[1], inputs, kernel)
    if s.learner == "topk_ae":
        values, places = codes.topk(s.active, sorted=False)
        codes = torch.zeros_like(codes).scatter_(1, places, values.relu())
    else:
        codes = codes.relu_()
    cost = functional.mse_loss(torch.addmm(p[2], codes, kernel.T), x, reduction="sum") / 2
    if s.learner == "l1_ae":
        cost = cost + s.l1 * codes.sum()
    if s.learner == "denoising_ae":
        return cost / len(x) + s.weight_decay / 2 * kernel.square().sum()
    return cost / len(x)


def _rbm_cost(p: list[Tensor], s: Any, variance: float, x: Tensor) -> Tensor:
    def energy(visible: Tensor, drive: Tensor) -> Tensor:
        return -(functional.softplus(drive).sum(1) + visible @ p[2]).mean()

    drive = torch.addmm(p[1], x, p[0])
    chances = drive.sigmoid()
    with torch.no_grad():
        mean = variance * torch.addmm(p[2], (torch.rand_like(drive) < chances).float(), p[0].T)
        dream = mean + variance**0.5 * torch.randn_like(mean)
    rate = chances.mean(0)
    kl = -s.rho * rate.log() - (1 - s.rho) * (1 - rate).log()
    contrast = energy(x, drive) - energy(dream, torch.addmm(p[1], dream, p[0]))
    return contrast + s.beta * kl.sum() + s.weight_decay / 2 * p[0].square().sum()


def _lloyd(kernel: Tensor, x: Tensor, s: Any) -> dict[str, Tensor]:
    centres = kernel.T.contiguous()
    for _ in range(s.iterations):
        sums, counts = torch.zeros_like(centres), centres.new_zeros(len(centres), 1)
        bias = -centres.square().sum(1) / 2
        for block in x.split(2048):
            if s.learner == "omp":
                drive = block @ centres.T
                chosen = drive.abs().max(1).indices
                sums.index_add_(0, chosen, block * drive.gather(1, chosen[:, None]))
            else:
                chosen = torch.addmm(bias, block, centres.T).max(1).indices
                sums.index_add_(0, chosen, block)
            counts += chosen.bincount(minlength=len(centres))[:, None]
        moved = functional.normalize(sums) if s.learner == "omp" else sums / counts
        centres = torch.where(counts > 0, moved, centres)
    return {"kernel": centres.T, "bias": -centres.square().sum(1) / 2 * (s.learner == "kmeans")}


def _peer(start: dict[str, Any], x: Tensor, s: Any) -> dict[str, Any]:
    params = jax.tree.map(peers.tensor, start)
    if "lloyd" in LEARNERS[s.learner].solvers:
        return {"encoder": _lloyd(params["encoder"]["kernel"], x, s)}
    layers = params["encoder"], params["decoder"]
    p = [layer[k].requires_grad_() for layer in layers for k in ("kernel", "bias") if k in layer]
    if s.learner == "sparse_ae":
        peers.adam(p, functools.partial(peers.sparse_cost, p, s=s), x, s)
    elif s.learner == "rbm":
        peers.adam(p, functools.partial(_rbm_cost, p, s, float(start["noise"]["variance"])), x, s)
    else:
        peers.adam(p, functools.partial(_tied_cost, p, s), x, s)
    return params


def _row(data: Data, name: str) -> Row:
    iterations = 40 if "lloyd" in LEARNERS[name].solvers else 900
    s = features.settings(data, "coates", **_SHAPE, learner=name, iterations=iterations)
    x, config = features.patches(s, data), filters.learning_of(s)
    learn = compile_program(lambda x: learning.learn(config, x).run().params)
    first, _ = cold(lambda: learn(x))
    ours, own = timed(lambda: learn(x), 2)
    start, peer_x = features.start_of(s, x), peers.tensor(x)
    theirs, found = timed(lambda: _peer(start, peer_x, s), 2)
    found = config.learner.build().constrain(
        jax.tree.map(lambda t: t.detach().cpu().numpy(), found)
    )
    costs = [learning.measure(config, params, x).cost for params in (own, found)]
    quality = f"cost {costs[0]:.3f} against {costs[1]:.3f}; {first:.1f} s cold"
    return Row(f"Learner {name}, 30,011 x 147, K=333", ours, "PyTorch", theirs, quality)


def learners(data: Data) -> Iterator[Row]:
    for name in ("denoising_ae", "kmeans", "l1_ae", "omp", "rbm", "sparse_ae", "topk_ae"):
        yield _row(data, name)
