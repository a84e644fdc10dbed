"""The same work in PyTorch: data on the device, fused optimisers, no loaders, no logging."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(array: Any) -> Tensor:
    return torch.tensor(np.array(array), device=DEVICE)


def sparse_parameters(params: dict[str, Any]) -> list[Tensor]:
    layers = params["encoder"], params["decoder"]
    return [tensor(layer[part]).requires_grad_() for layer in layers for part in ("kernel", "bias")]


def sparse_cost(p: Sequence[Tensor], x: Tensor, s: Any) -> Tensor:
    codes = torch.addmm(p[1], x, p[0]).sigmoid_()
    mean = codes.mean(0)
    kl = s.rho * torch.log(s.rho / mean) + (1 - s.rho) * torch.log((1 - s.rho) / (1 - mean))
    error = functional.mse_loss(torch.addmm(p[3], codes, p[2]), x, reduction="sum") / (2 * len(x))
    decay = 0.5 * s.weight_decay * (p[0].square().sum() + p[2].square().sum())
    return error + decay + s.beta * kl.sum()


def sparse_lbfgs(start: dict[str, Any], x: Tensor, s: Any) -> float:
    p = sparse_parameters(start)
    solver = torch.optim.LBFGS(
        p, max_iter=s.iterations, max_eval=10**6, history_size=10, tolerance_grad=0,
        tolerance_change=0, line_search_fn="strong_wolfe",
    )  # fmt: skip

    def closure() -> Tensor:
        solver.zero_grad()
        cost = sparse_cost(p, x, s)
        cost.backward()
        return cost

    solver.step(closure)
    return sparse_cost(p, x, s).item()


def _epoch(optimizer: Any, loss: Callable[[Tensor], Tensor], count: int, batch: int) -> None:
    for rows in torch.randperm(count, device=DEVICE)[: count - count % batch].view(-1, batch):
        optimizer.zero_grad()
        loss(rows).backward()
        optimizer.step()


def adam(p: Sequence[Tensor], cost: Callable[[Tensor], Tensor], x: Tensor, s: Any) -> None:
    """Train `p` on batches of `x`, with our warm-up and decay."""
    optimizer, steps = torch.optim.Adam(p, fused=True), itertools.count()

    def loss(rows: Tensor) -> Tensor:
        done = next(steps) / s.iterations
        share = min(1, (done + 1 / s.iterations) / 0.03, 2 - 2 * done)
        optimizer.param_groups[0]["lr"] = s.learning_rate * share
        return cost(x.index_select(0, rows))

    for _ in range(s.iterations // (len(x) // s.batch_size)):
        _epoch(optimizer, loss, len(x), s.batch_size)


def sparse_adam(start: dict[str, Any], x: Tensor, s: Any) -> float:
    p = sparse_parameters(start)
    adam(p, lambda batch: sparse_cost(p, batch, s), x, s)
    return sparse_cost(p, x, s).item()


def mlp(train: Sequence[Tensor], validation: Sequence[Tensor], s: Any) -> float:
    """The best validation accuracy of a sigmoid network under SGD."""
    linears = [nn.Linear(a, b) for a, b in itertools.pairwise([train[0].shape[1], *s.layers, 10])]
    for linear in linears:
        nn.init.xavier_uniform_(linear.weight, gain=0 if linear is linears[-1] else 4)
        nn.init.zeros_(linear.bias)
    network = nn.Sequential(*[m for linear in linears for m in (linear, nn.Sigmoid())][:-1]).to(
        DEVICE
    )
    optimizer, best = torch.optim.SGD(network.parameters(), s.learning_rate, fused=True), 0.0

    def loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(network(train[0].index_select(0, rows)), train[1][rows])

    for _ in range(s.epochs):
        _epoch(optimizer, loss, len(train[0]), s.batch_size)
        with torch.inference_mode():
            right = network(validation[0]).argmax(1) == validation[1]
            best = max(best, right.float().mean().item())
    return best


def tied_autoencoder(x: Tensor, s: Any) -> float:
    """The mean loss of the last epoch."""
    kernel = nn.init.xavier_uniform_(torch.empty(s.layers[0], x.shape[1], device=DEVICE), gain=4)
    p = [kernel, *(torch.zeros(size, device=DEVICE) for size in kernel.shape)]
    optimizer = torch.optim.SGD([q.requires_grad_() for q in p], s.pretrain_rate, fused=True)
    losses: list[Tensor] = []

    def loss(rows: Tensor) -> Tensor:
        clean = x.index_select(0, rows)
        codes = functional.linear(clean * (torch.rand_like(clean) >= s.corruption[0]), p[0], p[1])
        outputs = torch.addmm(p[2], codes.sigmoid_(), p[0])
        total = functional.binary_cross_entropy_with_logits(outputs, clean, reduction="sum")
        losses.append(total.detach())
        return total / len(rows)

    for _ in range(s.pretrain_epochs):
        losses.clear()
        _epoch(optimizer, loss, len(x), s.batch_size)
    return torch.stack(losses).mean().item() / s.batch_size


@torch.inference_mode()
def convolve_and_pool(
    e: Any, weights: dict[str, Tensor], images: Tensor, route: str, tile: int, dtype: torch.dtype
) -> Tensor:
    """Sigmoid features in quadrants, by `unfold` and a product, or (if standardised) `conv2d`."""
    size, floor = e.patch_size, 10 / 255**2
    kernel = weights["whitening"] @ weights["kernel"]
    bias = (weights["bias"] - weights["mean"] @ kernel).to(dtype)
    # Filters with zero mean remove each patch's mean as they go.
    filters = (
        (kernel - kernel.mean(0)).T.reshape(len(bias), size, size, -1).permute(0, 3, 1, 2).to(dtype)
    )
    kernel, pooled = kernel.to(dtype), []
    for block in images.split(tile):
        x = block / 255
        x = x @ x.new_tensor([[0.299], [0.587], [0.114]]) if e.grayscale else x
        if route == "conv2d":
            x, count = x.permute(0, 3, 1, 2), len(kernel)
            mean, square = (functional.avg_pool2d(v.mean(1, True), size, 1) for v in (x, x * x))
            gain = ((square - mean**2) * count / (count - 1) + floor).rsqrt_().to(dtype)
            drive = functional.conv2d((x - 0.5).to(dtype), filters)
            drive = torch.addcmul(bias[:, None, None], drive, gain, out=drive).permute(0, 2, 3, 1)
        else:
            x = x.unfold(1, size, 1).unfold(2, size, 1).permute(0, 1, 2, 4, 5, 3).flatten(3)
            x = x - x.mean(3, True)
            if e.normalise == "clip":
                x = x.mul_(0.4 / (3 * weights["deviation"])).clamp_(-0.4, 0.4)
            else:
                x = x.mul_((x.square().sum(3, True) / (x.shape[3] - 1) + floor).rsqrt_())
            drive = functional.linear(x.to(dtype), kernel.T, bias)
        parts = [part for half in drive.sigmoid_().chunk(2, 1) for part in half.chunk(2, 2)]
        pooled.append(torch.cat([part.sum((1, 2)) for part in parts], 1))
    return torch.cat(pooled).float()
