"""The patch learners in PyTorch, from the same start as ours."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn import functional

from experiments.benchmarks.peers import adam, plain, prepared, sparse_cost, tensor

Params = dict[str, dict[str, Tensor]]


def _error(rebuilt: Tensor, x: Tensor) -> Tensor:
    return functional.mse_loss(rebuilt, x, reduction="sum") / (2 * len(x))


def _denoising_cost(p: list[Tensor], s: Any, x: Tensor) -> Tensor:
    masked = x * (torch.rand_like(x) >= s.corruption) / (1 - s.corruption)
    codes = torch.addmm(p[1], masked, p[0]).relu_()
    return _error(torch.addmm(p[2], codes, p[0].T), x) + s.weight_decay / 2 * p[0].square().sum()


def _l1_cost(p: list[Tensor], s: Any, x: Tensor) -> Tensor:
    kernel = functional.normalize(p[0], dim=0)
    codes = torch.addmm(p[1], x, kernel).relu_()
    return _error(torch.addmm(p[2], codes, kernel.T), x) + s.l1 / len(x) * codes.sum()


def _topk_cost(p: list[Tensor], s: Any, x: Tensor) -> Tensor:
    """Only the choice of units reads the whole dictionary."""
    atoms = functional.normalize(p[0], dim=0).T.contiguous()
    with torch.no_grad():
        units = functional.linear(x, atoms, p[1]).topk(s.active, sorted=False).indices.flatten()
    chosen = atoms.index_select(0, units).view(len(x), s.active, -1)
    codes = (chosen * x[:, None]).sum(2) + p[1].index_select(0, units).view(len(x), -1)
    return _error((codes.relu()[..., None] * chosen).sum(1) + p[2], x)


def _rbm_cost(p: list[Tensor], s: Any, x: Tensor) -> Tensor:
    """It has the gradient of contrastive divergence, with no logarithm for each code."""
    preactivation, variance = torch.addmm(p[1], x, p[0]), p[3].detach()
    chances = preactivation.sigmoid()
    with torch.no_grad():
        mean = variance * torch.addmm(
            p[2], (torch.rand_like(preactivation) < chances).float(), p[0].T
        )
        dream = mean + variance**0.5 * torch.randn_like(mean)
    dreamt, rate = torch.addmm(p[1], dream, p[0]), chances.mean(0)
    contrast = (dreamt.detach().sigmoid() * dreamt).sum() - (chances.detach() * preactivation).sum()
    kl = -s.rho * rate.log() - (1 - s.rho) * (1 - rate).log()
    penalties = s.beta * kl.sum() + s.weight_decay / 2 * p[0].square().sum()
    return contrast / len(x) + (dream - x).mean(0) @ p[2] + penalties


_COSTS = {
    "denoising_ae": _denoising_cost,
    "l1_ae": _l1_cost,
    "rbm": _rbm_cost,
    "sparse_ae": lambda p, s, x: sparse_cost(p, x, s),
    "topk_ae": _topk_cost,
}


def by_adam(start: Params, x: Tensor, s: Any, *, compiled: bool) -> Params:
    params = jax.tree.map(lambda array: tensor(array).requires_grad_(), start)
    layers = [params[name] for name in ("encoder", "decoder", "noise") if name in params]
    p = [
        layer[part] for layer in layers for part in ("kernel", "bias", "variance") if part in layer
    ]
    adam(p, functools.partial(_COSTS[s.learner], p, plain(s)), x, s, compiled=compiled)
    return params


def _with_bias(centres: Tensor, s: Any) -> Params:
    bias = -centres.square().sum(1) / 2 * (s.learner == "kmeans")
    return {"encoder": {"kernel": centres.T, "bias": bias}}


def _nearest(centres: Tensor, bias: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    return torch.addmm(bias, block, centres.T).max(1).indices, block


def _best_match(centres: Tensor, _: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
    preactivation = block @ centres.T
    chosen = preactivation.abs().max(1).indices
    return chosen, block * preactivation.gather(1, chosen[:, None])


def by_lloyd(start: Params, x: Tensor, s: Any, *, compiled: bool) -> Params:
    centres, ones = tensor(start["encoder"]["kernel"]).T.contiguous(), torch.ones_like(x[:, :1])
    assign = prepared(_best_match if s.learner == "omp" else _nearest, compiled)
    for _ in range(s.iterations):
        sums, counts = torch.zeros_like(centres), centres.new_zeros(len(centres), 1)
        bias = _with_bias(centres, s)["encoder"]["bias"]
        for block in x.split(len(x) if x.is_cuda else 2048):
            chosen, terms = assign(centres, bias, block)
            sums.index_add_(0, chosen, terms)
            counts.index_add_(0, chosen, ones[: len(block)])
        moved = functional.normalize(sums) if s.learner == "omp" else sums / counts
        centres = torch.where(counts > 0, moved, centres)
    return _with_bias(centres, s)


def by_scikit_learn(start: Params, x: Tensor, s: Any) -> Params:
    centres = tensor(start["encoder"]["kernel"]).T.numpy()
    model = KMeans(s.hidden, init=centres, max_iter=s.iterations, tol=0).fit(x.numpy())
    return _with_bias(tensor(model.cluster_centers_), s)


def _batched_cost(p: Sequence[Tensor], rho: Tensor, beta: Tensor, x: Tensor) -> Tensor:
    """The sum of all trials' sparse costs, up to a constant and without the weight decay."""
    shared = x.expand(len(rho), *x.shape)
    codes = torch.baddbmm(p[1], shared, p[0]).sigmoid_()
    error = functional.mse_loss(torch.baddbmm(p[3], codes, p[2]), shared, reduction="sum")
    mean = codes.mean(1)
    return error / (2 * len(x)) - (beta * (rho * mean.log() + (1 - rho) * (-mean).log1p())).sum()


def sparse_scan(
    starts: Sequence[Params], x: Tensor, trials: Sequence[Any], *, compiled: bool
) -> list[float]:
    """Each trial's cost. All trials take each step together, on one batch."""
    p = [
        torch.stack([torch.atleast_2d(tensor(start[layer][part])) for start in starts])
        for layer in ("encoder", "decoder")
        for part in ("kernel", "bias")
    ]
    p, s = [stack.requires_grad_() for stack in p], trials[0]
    rho, beta = x.new_tensor([[trial.rho, trial.beta] for trial in trials]).T[..., None].clone()
    groups = [{"params": p[::2], "weight_decay": s.weight_decay}, {"params": p[1::2]}]
    adam(groups, functools.partial(_batched_cost, p, rho, beta), x, s, compiled=compiled)
    with torch.no_grad():
        costs = [sparse_cost([q[i] for q in p], x, trial) for i, trial in enumerate(trials)]
    return torch.stack(costs).tolist()
