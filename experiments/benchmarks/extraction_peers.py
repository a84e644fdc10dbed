"""Convolving and pooling in PyTorch. Each function makes an extractor for one tile of images."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from experiments.benchmarks.peers import plain, tensor

Filters = Any
"""The fields of sae-jax's `Filters`. A peer's command must not pay for importing JAX."""
Extract = Callable[[Tensor], Tensor]


def _patches(x: Tensor, size: int) -> Tensor:
    return x.unfold(1, size, 1).unfold(2, size, 1).permute(0, 1, 2, 4, 5, 3).flatten(3)


def _folded(filters: Filters, kernel: Tensor) -> tuple[Tensor, Tensor]:
    kernel = tensor(filters.whitening.matrix) @ kernel
    return kernel, -tensor(filters.whitening.mean) @ kernel


def one_layer(s: Any, layers: list[Filters], dtype: torch.dtype, convolve: bool = False) -> Extract:
    """Sigmoid features in quadrants, by `unfold` and a product, or (if standardised) `conv2d`."""
    (first,), s, floor = layers, plain(s), 10 / 255**2
    size, limit, encoder = s.patch_size, 3 * float(first.deviation), first.params["encoder"]
    kernel, bias = _folded(first, tensor(encoder["kernel"]))
    bias, count = (bias + tensor(encoder["bias"])).to(dtype), len(kernel)
    # Filters with zero mean remove each patch's mean as they go.
    filters = (kernel - kernel.mean(0)).T.reshape(len(bias), size, size, -1).permute(0, 3, 1, 2)
    filters, kernel, luma = filters.to(dtype), kernel.to(dtype), tensor([[0.299], [0.587], [0.114]])
    luma = luma.float()

    def extract(images: Tensor) -> Tensor:
        x = images / 255 @ luma if s.grayscale else images / 255
        if convolve:
            x = x.permute(0, 3, 1, 2)
            mean, square = (functional.avg_pool2d(v.mean(1, True), size, 1) for v in (x, x * x))
            gain = ((square - mean**2) * count / (count - 1) + floor).rsqrt_().to(dtype)
            preactivation = functional.conv2d((x - 0.5).to(dtype), filters)
            preactivation = preactivation.mul_(gain).add_(bias[:, None, None]).permute(0, 2, 3, 1)
        else:
            x = _patches(x, size)
            x = x - x.mean(3, True)
            if s.normalise == "clip":
                x = x.mul_(0.4 / limit).clamp_(-0.4, 0.4)
            else:
                x = x.mul_((x.square().sum(3, True) / (count - 1) + floor).rsqrt_())
            preactivation = functional.linear(x.to(dtype), kernel.T, bias)
        parts = [part for half in preactivation.sigmoid_().chunk(2, 1) for part in half.chunk(2, 2)]
        return torch.cat([part.sum((1, 2)) for part in parts], 1).float()

    return extract


def _gaussians(length: int, count: int, overlap: float) -> np.ndarray:
    from sae_jax.ops.pooling import gaussian_windows

    side, weights = gaussian_windows(length, count, overlap)
    return np.float32(weights.repeat(side, axis=1)[:, :length])


def two_layers(s: Any, layers: list[Filters], dtype: torch.dtype) -> Extract:
    """The recipe of the presets `fast` and `best`, on 32x32 images."""
    (first, second), size, grid = layers, s.patch_size, s.map_size
    units = [functional.normalize(tensor(f.params["encoder"]["kernel"]), dim=0) for f in layers]
    kernel, bias = (part.to(dtype) for part in _folded(first, units[0]))
    above = (units[1] / float(second.deviation)).to(dtype)
    channels, directions = (
        (tensor(w.matrix).T.contiguous().to(dtype), tensor(-w.mean @ w.matrix).to(dtype))
        for w in (second.channels, second.whitening)
    )
    near = _gaussians(33 - size, grid, 0.375)
    near = tensor(near / near.sum(axis=1, keepdims=True)).to(dtype)
    pools = [_gaussians(grid, layer.pool, s.pool_overlap) for layer in s.layers]
    pools = [tensor(np.kron(pool, pool)).to(dtype) for pool in pools]
    cuts = [layer.threshold for layer in s.layers]

    def signs(z: Tensor, cut: float) -> tuple[Tensor, Tensor]:
        return (z - cut).relu_(), (-cut - z).relu_()

    def smooth(z: Tensor) -> Tensor:
        return near @ (near @ z.flatten(2)).unflatten(2, z.shape[2:])

    def extract(images: Tensor) -> Tensor:
        x = _patches(torch.cat([images, images.flip(2)]) / 255, size)
        mean = x.mean(3, True)
        x = x - mean
        gain = (x.square().sum(3, True) / (x.shape[3] - 1) + 100 / 255**2).rsqrt_()
        x = torch.addcmul(4 * (mean - 0.5), x, gain).to(dtype)
        means = torch.cat([*map(smooth, signs(functional.linear(x, kernel.T, bias), cuts[0]))], 3)
        maps = functional.pad(functional.linear(means.sqrt(), *channels), (0, 0, 1, 1, 1, 1))
        z = functional.linear(_patches(maps, 3), *directions).flatten(1, 2) @ above
        top = torch.cat([pools[1] @ sign for sign in signs(z, cuts[1])], 2)
        pooled = torch.cat([(pools[0] @ means.flatten(1, 2)).flatten(1), top.flatten(1)], 1)
        return pooled.float().sqrt_().unflatten(0, (2, -1)).mean(0)

    return extract
