"""The shape and the pixel range of a view's images, and resizing to that shape."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from sae_jax.data.arrays import as_examples, check_finite
from sae_jax.data.limits import allocate
from sae_jax.errors import UsageError

WORKING_SIDE = 64
"""A working size has about as many pixels as a square of this side."""
_MIN_SIDE = 16
SIZE_HINT = "Pass a smaller --image_size, or use fewer images."
Size = tuple[int, int]
_SAMPLE_PIXELS = 2**20
_DIMMEST_BYTES = 32
"""Bytes that all lie below this are masks or counts, which 0 to 255 would leave black."""


@dataclass(frozen=True)
class ImageSchema:
    image: tuple[int, ...]
    """The height, width and channels of a whole image."""
    low: float = 0.0
    high: float = 255.0
    bytes: bool = True
    half: int | None = None
    """0 or 1 if the view is the left or the right half of each image."""
    resized: bool = False
    framed: bool = False
    """Whether images of any size are fitted into `image`, with their proportions kept."""
    format_1: bool = False
    """Models of format 1 record no range. If trained on bytes, they read 16-bit files as bytes."""

    @property
    def shape(self) -> tuple[int, ...]:
        height, width, channels = self.image
        return height, width if self.half is None else (width + self.half) // 2, channels

    def fitted(self, x: np.ndarray) -> ImageSchema:
        """Returns the schema with the pixel range of these training images."""
        sample = x[:: max(1, x.size // _SAMPLE_PIXELS)]
        if x.dtype == np.uint8 and not (sample.max() < _DIMMEST_BYTES and x.max() < _DIMMEST_BYTES):
            return self
        low, high = _pixel_range(sample)
        return replace(self, low=low, high=high if high > low else low + 1, bytes=False)

    def encode(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1:] != self.shape and self.half is not None:
            x = halves(x)[self.half]
        return x if self.bytes else x.astype(np.float32, copy=False)

    def convert(self, raw: object, confounds: object = None) -> np.ndarray:
        """Checks the images' shape and units. Whole images are cut if the view is a half."""
        x = as_examples(raw)
        shapes = self.shape, self.image
        if self.framed and x.shape[3:] == self.image[2:] and x.shape[1:] not in shapes:
            x = resize_all(x, (self.image[0], self.image[1]), "The input", framed=True)
        if x.shape[1:] not in shapes:
            raise UsageError(
                f"This model takes an array of shape (n, {', '.join(map(str, self.shape))}), one "
                f"example a row, but the input has shape {x.shape}. The last number counts "
                "colours, bands or pages."
            )
        check_finite(x, "The input")
        if self.bytes and x.dtype != np.uint8:
            # Floats could mean 0 to 1 or 0 to 255, and a wrong guess would predict nonsense.
            raise UsageError(
                "This model was trained on images of bytes, from 0 to 255, but the input is of "
                "another type. Convert it to uint8 on that scale."
            )
        if len(x) and not (self.bytes or self.format_1):
            self._check_units(x[:: max(1, x.size // _SAMPLE_PIXELS)])
        return self.encode(x)

    def to_json(self) -> dict[str, object]:
        return {"kind": "image", **asdict(self), "image": list(self.image)}

    def _check_units(self, x: np.ndarray) -> None:
        (low, high), span = _pixel_range(x), self.high - self.low
        is_far = low < self.low - 10 * span or high > self.high + 10 * span
        is_rescaled = 0 <= low < high <= 1 and span > 10 and (x % 1).any()
        if is_far or is_rescaled or (x.dtype == np.uint8 and self.high > 1000):
            raise UsageError(
                f"This model was trained on pixels from {self.low:g} to {self.high:g}, but the "
                f"input's run from {low:g} to {high:g}. Give it in the training images' units."
            )


def _pixel_range(x: np.ndarray) -> tuple[float, float]:
    """The least and greatest pixel, apart from any that lie far from all the rest."""
    values, counts = np.unique(x, return_counts=True)
    values, share = values.astype(float), np.cumsum(counts) / x.size
    # Hot pixels are rare, and a no-data value is a single value however common it is.
    core = values[np.searchsorted(share, 0.001) : np.searchsorted(share, 0.999) + 1]
    core = core if len(core) > 1 else values
    trim = min(max(2, len(core) // 100), (len(core) - 1) // 4)
    low, high = core[trim], core[-1 - trim]
    near = values[(values >= low - 3 * (high - low)) & (values <= high + 3 * (high - low))]
    return float(near[0]), float(near[-1])


def working_size(sizes: Sequence[Sequence[int]]) -> Size:
    """The typical (height, width) among `sizes`, shrunk if it is large."""
    logs = np.log(sizes)
    area, shape = np.median(logs.sum(axis=1)), np.median(logs[:, 0] - logs[:, 1])
    typical = np.exp(np.array([area + shape, area - shape]) / 2)
    share = min(1, max(WORKING_SIDE / math.exp(area / 2), _MIN_SIDE / typical.min()))
    height, width = np.maximum(np.round(typical * share), 1).astype(int).tolist()
    return height, width


def fitted_size(size: Sequence[int], frame: Size) -> Size:
    """The largest size of these proportions that fits in `frame`, give or take one pixel."""
    share = min(frame[0] / size[0], frame[1] / size[1])
    height, width = (
        room if room - n * share <= 1 else max(1, round(n * share))
        for n, room in zip(size, frame, strict=True)
    )
    return height, width


def pad_to_frame(pixels: np.ndarray, frame: Size) -> np.ndarray:
    """Centres an image in `frame`, padded with its mean colour, which makes the faintest edge."""
    mean = pixels.mean(axis=(0, 1))
    framed = np.empty((*frame, pixels.shape[2]), pixels.dtype)
    framed[:] = mean.round() if pixels.dtype == np.uint8 else mean
    top, left = (frame[0] - pixels.shape[0]) // 2, (frame[1] - pixels.shape[1]) // 2
    framed[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return framed


def resize_all(x: np.ndarray, size: Size, what: object, *, framed: bool = False) -> np.ndarray:
    """Stretches images to `size` or, if `framed`, fits them into it with their proportions kept."""
    from PIL import Image

    resized = allocate((len(x), *size, x.shape[3]), x.dtype, what, SIZE_HINT)
    height, width = fitted_size(x.shape[1:3], size) if framed else size
    for row, image in enumerate(x):
        planes = (Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0))
        scaled = (plane.resize((width, height), Image.Resampling.BICUBIC) for plane in planes)
        pixels = np.dstack([*map(np.asarray, scaled)])
        resized[row] = pad_to_frame(pixels, size) if framed else pixels
    return resized


def halves(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the left and right halves, uncopied. The middle column of an odd width goes right."""
    middle = images.shape[2] // 2
    if middle == 0:
        raise UsageError("Images one pixel wide have no halves. Give two views as x and y.")
    return images[:, :, :middle], images[:, :, middle:]
