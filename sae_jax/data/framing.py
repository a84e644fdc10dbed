"""Bring images of any size to one working size, with their proportions kept."""

import math
from collections.abc import Sequence

import numpy as np

from sae_jax.data.limits import allocate

WORKING_SIDE = 64
"""A working size has about as many pixels as a square of this side."""
_THINNEST = 16
SMALLER = "Pass a smaller --image_size, or use fewer images."

Size = tuple[int, int]


def working_size(sizes: Sequence[Sequence[int]]) -> Size:
    """The typical (height, width) among `sizes`, shrunk if it is large."""
    logs = np.log(sizes)
    area, shape = np.median(logs.sum(axis=1)), np.median(logs[:, 0] - logs[:, 1])
    typical = np.exp(np.array([area + shape, area - shape]) / 2)
    share = min(1, max(WORKING_SIDE / math.exp(area / 2), _THINNEST / typical.min()))
    height, width = np.maximum(np.round(typical * share), 1).astype(int).tolist()
    return height, width


def inside(size: Sequence[int], frame: Size) -> Size:
    """The largest size in these proportions that fits in `frame`, give or take one pixel."""
    share = min(frame[0] / size[0], frame[1] / size[1])
    height, width = (
        room if room - n * share <= 1 else max(1, round(n * share))
        for n, room in zip(size, frame, strict=True)
    )
    return height, width


def centred(pixels: np.ndarray, frame: Size) -> np.ndarray:
    """One image in the middle of `frame`, on its own mean colour, which adds the faintest edge."""
    mean = pixels.mean(axis=(0, 1))
    framed = np.empty((*frame, pixels.shape[2]), pixels.dtype)
    framed[:] = mean.round() if pixels.dtype == np.uint8 else mean
    top, left = (frame[0] - pixels.shape[0]) // 2, (frame[1] - pixels.shape[1]) // 2
    framed[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return framed


def resize_all(x: np.ndarray, size: Size, what: object, *, framed: bool = False) -> np.ndarray:
    """Images of bytes or float32 with any number of channels, stretched or `framed` to `size`."""
    from PIL import Image

    resized = allocate((len(x), *size, x.shape[3]), x.dtype, what, SMALLER)
    height, width = inside(x.shape[1:3], size) if framed else size
    for row, image in enumerate(x):
        planes = (Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0))
        scaled = (plane.resize((width, height), Image.Resampling.BICUBIC) for plane in planes)
        pixels = np.dstack([*map(np.asarray, scaled)])
        resized[row] = centred(pixels, size) if framed else pixels
    return resized


def note(size: Sequence[int]) -> str:
    return (
        f"The images are fitted into {size[0]}x{size[1]} pixels, with their proportions kept. "
        "--image_size sets another size."
    )
