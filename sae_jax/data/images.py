"""Encoded images into bytes of one size, and arrays of images into another size."""

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from sae_jax.data.contents import Request
from sae_jax.data.limits import MAX_IMAGE_PIXELS, allocate
from sae_jax.errors import UsageError

# Naming the formats keeps a mislabelled file away from Pillow's other decoders.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SMALLER = "Pass a smaller --image_size, or use fewer images."
_RESAMPLING = Image.Resampling.BICUBIC
_THREADS = 4
_THREADED_PIXELS = 128**2
"""A smaller image is mostly Python's work, which threads only slow down."""

Encoded = tuple[str, Path | IO[bytes]]
"""What to call an image in a message, and where its bytes are."""


def decode_all(images: Iterable[Encoded], count: int, what: object, request: Request) -> np.ndarray:
    """(count, height, width, channels) bytes: gray if every image is, or as a model was trained."""
    size, gray, half_size = request.image_size, None, None
    if len(trained := request.trained.get("shape", ())) == 3:
        size, gray = (trained[0], trained[1]), trained[2] == 1
        half_size = (trained[0], trained[1] // 2) if request.trained.get("halves") else None
    remaining = iter(images)
    if (first := next(remaining, None)) is None:
        return np.empty((0, 0, 0, 0), np.uint8)

    def as_gray(image: Image.Image) -> bool:
        return _is_gray(image) if gray is None else gray

    def read(encoded: Encoded) -> tuple[str, np.ndarray]:
        with _opened(*encoded) as image:
            return encoded[0], _decode(image, encoded[0], size, gray=as_gray(image))

    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        with _opened(*first) as image:
            if half_size == (image.height, image.width):
                size = half_size  # These are left halves already.
            # Sized from the header, so that too much is refused before any decoding.
            depth = 1 if as_gray(image) else 3
            shape = size or (image.height, image.width)
            x = allocate((count, *shape, depth), np.uint8, what, _SMALLER)
            apply = _in_threads if image.width * image.height >= _THREADED_PIXELS else map
        decoded = apply(read, itertools.chain([first], remaining))
        progress = tqdm(decoded, "Reading images", count, leave=False, delay=2, disable=None)
        for row, (name, pixels) in enumerate(progress):
            if row == 0:
                x = x.reshape(count, *pixels.shape)  # EXIF may have swapped height and width.
            elif pixels.shape[:2] != x.shape[1:3]:
                raise UsageError(
                    f"The images differ in size: {first[0]} is {x.shape[1]} high and {x.shape[2]} "
                    f"wide, but {name} is {pixels.shape[0]} by {pixels.shape[1]}. "
                    "Pass --image_size, such as --image_size=32, to resize them all."
                )
            elif pixels.shape[2] > x.shape[3]:
                so_far, x = x[:row], allocate((*x.shape[:3], 3), np.uint8, what, _SMALLER)
                x[:row] = so_far
                del so_far
            x[row] = pixels
    return x


def _in_threads(function: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    """`map`, with a few items under way at once. `Executor.map` would take in all of them."""
    with ThreadPoolExecutor(_THREADS) as threads:
        ahead = deque(threads.submit(function, i) for i in itertools.islice(items, 2 * _THREADS))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(threads.submit(function, i) for i in itertools.islice(items, 1))


def resize_all(x: np.ndarray, size: tuple[int, int], what: object) -> np.ndarray:
    """Images of bytes or float32, with any number of channels, at another height and width."""
    resized = allocate((len(x), *size, x.shape[3]), x.dtype, what, _SMALLER)
    for row, channel in np.ndindex(len(x), x.shape[3]):
        plane = Image.fromarray(x[row, :, :, channel])
        resized[row, :, :, channel] = plane.resize(size[::-1], _RESAMPLING)
    return resized


@contextlib.contextmanager
def _opened(name: str, file: Path | IO[bytes]) -> Iterator[Image.Image]:
    too_large = f"{name} has more than {MAX_IMAGE_PIXELS:,} pixels. Shrink or remove it."
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise UsageError(too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise UsageError(too_large) from error
    except UsageError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow raises each of these.
        raise UsageError(
            f"{name} cannot be read as an image ({error}). Replace or remove it."
        ) from error


def _is_gray(image: Image.Image) -> bool:
    if image.mode in ("P", "PA") and image.palette is not None:
        layout, colours = image.palette.getdata()
        step = 3 if layout == "RGB" else 4
        return colours[0::step] == colours[1::step] == colours[2::step]
    return Image.getmodebase(image.mode) == "L"


def _decode(
    image: Image.Image, name: str, size: tuple[int, int] | None, *, gray: bool
) -> np.ndarray:
    if size is not None:
        # JPEG can decode a large photograph at a fraction of its size, several times faster.
        image.draft(None, (2 * max(size), 2 * max(size)))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise UsageError(f"{name} has floating-point pixels. Save such images in an .npz file.")
    if image.mode.startswith("I"):  # `convert` would clip 16-bit values rather than scale them.
        image = Image.fromarray(np.round(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    if image.mode != (mode := "L" if gray else "RGB"):
        image = image.convert(mode)
    if size is not None:
        image = image.resize(size[::-1], _RESAMPLING)
    return np.atleast_3d(np.asarray(image))
