"""The same work in PyTorch: data on the device, fused optimisers, no loaders, no logging."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.optimizer import ParamsT

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EAGER = "PyTorch" if DEVICE == "cpu" else "PyTorch in a CUDA graph"
WAYS = {EAGER: False, "`torch.compile`": True}
"""Whether each way to run a peer is compiled."""
T = TypeVar("T")
Step = Callable[[Tensor], None]
_WARM_UP_STEPS = 3

torch.set_flush_denormal(True)  # As XLA does; arithmetic on them is very slow.
if DEVICE == "cuda":
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default too.


def tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.tensor(np.array(values), device=DEVICE)


def array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()


def plain(s: Any) -> SimpleNamespace:
    """`torch.compile` cannot see through our settings, and would break its graph at each one."""
    return SimpleNamespace(**s.values)


def prepared[T](function: Callable[..., T], compiled: bool) -> Callable[..., T]:
    return torch.compile(function, dynamic=False) if compiled else function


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


def sparse_lbfgs(start: dict[str, Any], x: Tensor, s: Any, *, compiled: bool) -> float:
    p = sparse_parameters(start)
    loss = prepared(functools.partial(sparse_cost, p, x, plain(s)), compiled)
    solver = torch.optim.LBFGS(
        p, max_iter=s.iterations, max_eval=10**6, history_size=10, tolerance_grad=0,
        tolerance_change=0, line_search_fn="strong_wolfe",
    )  # fmt: skip

    def closure() -> Tensor:
        solver.zero_grad()
        cost = loss()
        cost.backward()
        return cost

    solver.step(closure)
    return sparse_cost(p, x, s).item()


def batches(count: int, size: int) -> Tensor:
    """One epoch's row numbers, a batch in each row."""
    return torch.randperm(count, device=DEVICE)[: count - count % size].view(-1, size)


def graphed(step: Step) -> Step:
    """On a GPU, `step` as a CUDA graph, which is recorded after its first few calls."""
    if DEVICE == "cpu":
        return step
    graph, calls, stream = torch.cuda.CUDAGraph(), itertools.count(), torch.cuda.Stream()
    held: list[Tensor] = []

    def replay(rows: Tensor) -> None:
        if next(calls) < _WARM_UP_STEPS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step(rows)
            torch.cuda.current_stream().wait_stream(stream)
            return
        if not held:
            held.append(rows.clone())
            with torch.cuda.graph(graph):
                step(held[0])
        held[0].copy_(rows)
        graph.replay()

    return replay


def adam(
    p: ParamsT,
    cost: Callable[..., Tensor],
    x: Tensor | Sequence[Tensor],
    s: Any,
    *,
    steps: int | None = None,
    compiled: bool = False,
    graph: bool = True,
    each_epoch: Callable[[], None] = lambda: None,
) -> None:
    """Train `p` on batches of `x`, which may be several arrays, with our warm-up and decay."""
    arrays, steps = [x] if isinstance(x, Tensor) else x, steps or s.iterations
    rate = torch.zeros((), device=DEVICE)
    optimizer = torch.optim.Adam(p, rate, fused=True, capturable=DEVICE == "cuda")
    cost = prepared(cost, compiled)

    def step(rows: Tensor) -> None:
        optimizer.zero_grad()
        cost(*(part.index_select(0, rows) for part in arrays)).backward()
        optimizer.step()

    take, done = graphed(step) if graph else step, 0
    while done < steps:
        for rows in batches(len(arrays[0]), s.batch_size)[: steps - done]:
            rate.fill_(s.learning_rate * min(1, (done + 1) / (0.03 * steps), 2 - 2 * done / steps))
            take(rows)
            done += 1
        each_epoch()
