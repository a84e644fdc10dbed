"""Networks in PyTorch. Where a step is small, its gradient is written out and added in place."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from experiments.benchmarks.peers import DEVICE, adam, batches, graphed


def _glorot(*shape: int, gain: float) -> Tensor:
    limit = gain * (6 / (shape[-2] + shape[-1])) ** 0.5
    return torch.empty(shape, device=DEVICE).uniform_(-limit, limit)


def _through_sigmoid(slope: Tensor, codes: Tensor) -> Tensor:
    return torch.ops.aten.sigmoid_backward(slope, codes)


def mlps(
    train: Sequence[Tensor], validation: Sequence[Tensor], s: Any, rates: Sequence[float]
) -> list[float]:
    """The best validation accuracy of a sigmoid network under SGD, at each rate.

    All trials see the same batches, so their first layers are one wide matrix.
    """
    (x, y), trials, widths = train, len(rates), [*s.layers, 10]
    first = _glorot(x.shape[1], widths[0], gain=4).repeat(1, trials)
    kernels = [_glorot(a, b, gain=4).repeat(trials, 1, 1) for a, b in itertools.pairwise(widths)]
    kernels[-1].zero_()
    biases = [x.new_zeros(trials, 1, width) for width in widths]
    paces, targets = x.new_tensor(rates)[:, None, None] / s.batch_size, x.new_ones(10).diag()[y]

    def forward(batch: Tensor) -> list[Tensor]:
        wide = torch.addmm(biases[0].view(-1), batch, first)
        layers = [wide.view(len(batch), trials, -1).transpose(0, 1)]
        for kernel, bias in zip(kernels, biases[1:], strict=True):
            layers.append(torch.baddbmm(bias, layers[-1].sigmoid_(), kernel))
        return layers

    @graphed
    def step(rows: Tensor) -> None:
        batch = x.index_select(0, rows)
        *hidden, logits = forward(batch)
        change = (targets.index_select(0, rows) - logits.softmax(2)).mul_(paces)
        for codes, kernel, bias in zip(hidden[::-1], kernels[::-1], biases[:0:-1], strict=True):
            below = _through_sigmoid(torch.bmm(change, kernel.mT), codes)
            kernel.baddbmm_(codes.mT, change)
            bias += change.sum(1, True)
            change = below
        first.addmm_(batch.T, change.transpose(0, 1).flatten(1))
        biases[0] += change.sum(1, True)

    best = x.new_zeros(trials)
    with torch.inference_mode():
        for _ in range(s.epochs):
            for rows in batches(len(x), s.batch_size):
                step(rows)
            guesses = [forward(part)[-1].argmax(2) for part in validation[0].split(1024)]
            best = best.maximum((torch.cat(guesses, 1) == validation[1]).float().mean(1))
    return best.tolist()


@torch.inference_mode()
def tied_autoencoder(x: Tensor, s: Any) -> float:
    """The mean loss of the last epoch."""
    kernel, pace = _glorot(s.layers[0], x.shape[1], gain=4), s.pretrain_rate / s.batch_size
    inner, outer, loss = (x.new_zeros(size) for size in (*kernel.shape, ()))

    @graphed
    def step(rows: Tensor) -> None:
        clean = x.index_select(0, rows)
        masked = clean * (torch.rand_like(clean) >= s.corruption[0])
        codes = functional.linear(masked, kernel, inner).sigmoid_()
        outputs = torch.addmm(outer, codes, kernel)
        loss.add_(functional.binary_cross_entropy_with_logits(outputs, clean, reduction="sum"))
        change = (clean - outputs.sigmoid_()).mul_(pace)
        below = _through_sigmoid(change @ kernel.T, codes)
        kernel.addmm_(torch.cat([codes, below]).T, torch.cat([change, masked]))
        inner.add_(below.sum(0))
        outer.add_(change.sum(0))

    for _ in range(s.pretrain_epochs):
        loss.zero_()
        for rows in batches(len(x), s.batch_size):
            step(rows)
    return loss.item() / (len(x) - len(x) % s.batch_size)


def relu_network(widths: Sequence[int]) -> nn.Module:
    linears = [nn.Linear(a, b, device=DEVICE) for a, b in itertools.pairwise(widths)]
    for linear in linears:
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
    return nn.Sequential(*[part for linear in linears for part in (linear, nn.ReLU(True))][:-1])


def relu_classifier(x: Tensor, y: Tensor, s: Any) -> nn.Module:
    network = relu_network([x.shape[1], *s.layers, 10])

    def loss(batch: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(network(batch), labels)

    adam([*network.parameters()], loss, (x, y), s, steps=s.epochs * (len(x) // s.batch_size))
    return network


def relu_mapper(x: Tensor, y: Tensor, s: Any) -> nn.Module:
    network = relu_network([x.shape[1], *s.layers, y.shape[1]]).append(nn.Sigmoid())

    def loss(batch: Tensor, targets: Tensor) -> Tensor:
        return functional.mse_loss(network(batch), targets)

    adam([*network.parameters()], loss, (x, y), s, steps=s.epochs * (len(x) // s.batch_size))
    return network


def deep_cca(
    views: Sequence[Tensor], s: Any, objective: nn.Module, score: Callable[[nn.Module], float]
) -> nn.Module:
    """Both encoders, at the epoch with the best `score`."""
    encoders = nn.ModuleList(relu_network([v.shape[1], *s.layers, s.components]) for v in views)
    checks: list[tuple[float, dict[str, Tensor]]] = []

    def loss(*batch: Tensor) -> Tensor:
        return objective([encoder(view) for encoder, view in zip(encoders, batch, strict=True)])

    def check() -> None:
        checks.append((score(encoders), {k: v.clone() for k, v in encoders.state_dict().items()}))

    steps = s.epochs * (len(views[0]) // s.batch_size)
    # Its eigendecompositions wait for the host, which a CUDA graph cannot record.
    adam([*encoders.parameters()], loss, views, s, steps=steps, each_epoch=check, graph=False)
    encoders.load_state_dict(max(checks, key=lambda found: found[0])[1])
    return encoders
