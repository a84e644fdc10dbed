"""Decodes image files into one array, keeping their bit depth."""

import contextlib
import itertools
import math
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from tqdm import tqdm

from sae_jax.data.limits import DAMAGE_ERRORS, MAX_IMAGE_PIXELS, allocate, check_size
from sae_jax.data.readers.raw_view import ReadRequest
from sae_jax.data.schemas.image import (
    SIZE_HINT,
    ImageSchema,
    Size,
    fitted_size,
    pad_to_frame,
    resize_all,
    working_size,
)
from sae_jax.errors import UsageError

# Naming the formats keeps a mislabelled file away from Pillow's other decoders.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MEASURED_IMAGES = 200
_SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""
_THREADED_PIXELS = 128**2
"""Decoding a smaller image is mostly Python's work, which threads only slow down."""

# Each decoder has errors of its own, and those of imagecodecs are all `RuntimeError`s.
_DAMAGE = (*DAMAGE_ERRORS, SyntaxError, ValueError, LookupError, RuntimeError, struct.error)

File = Path | IO[bytes]
Encoded = tuple[str, File]
"""What to call an image in a message, and where its bytes are."""


class _TargetSize(NamedTuple):
    """A size to stretch images to or, if `framed`, to fit them into."""

    size: Size
    framed: bool = False


class _SizesDiffer(Exception):
    pass


def decode_all(
    images: Callable[[], Iterable[Encoded]], count: int, what: object, request: ReadRequest
) -> tuple[np.ndarray, bool]:
    """Returns the images, as bytes or float32, and whether a working size was chosen for them.

    Images keep their size unless a model or a flag gives one, or they differ in size, or they are
    large and the study shrinks those.
    """
    schema = request.schema if isinstance(request.schema, ImageSchema) else None
    with warnings.catch_warnings(action="ignore"):
        if size := request.image_size:
            if schema and (own := _size_of(next(iter(images())))) == schema.shape[:2]:
                size = own  # These may be halves already.
            fit = _TargetSize(size, schema is not None and schema.framed)
            return _decode_into_array(images(), count, what, fit, schema), False
        first = _size_of(next(iter(images())))
        if not request.shrink or working_size([first]) == first:
            with contextlib.suppress(_SizesDiffer):
                return _decode_into_array(images(), count, what, None, schema), False
        some = itertools.islice(images(), 0, None, -(-count // _MEASURED_IMAGES))
        fit = _TargetSize(working_size([*map(_size_of, some)]), framed=True)
        return _decode_into_array(images(), count, what, fit, schema), True


def decode(file: Path) -> np.ndarray:
    """One image, at its own size."""
    with _reporting_errors(str(file)):
        return _decode(file, None, None)


def _size_of(encoded: Encoded) -> Size:
    """The height and width as shown, from the header alone where that tells them."""
    with _reporting_errors(encoded[0]):
        if _is_tiff(encoded[1]):
            import tifffile

            with contextlib.suppress(tifffile.TiffFileError), tifffile.TiffFile(encoded[1]) as tiff:
                if (page := tiff.pages.first).tags.valueof("Orientation") not in _SIDEWAYS:
                    return page.imagelength, page.imagewidth
            height, width, _ = _decode(encoded[1], None, None).shape
            return height, width
        with Image.open(encoded[1], formats=_FORMATS) as image:
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            return image.size if is_turned else (image.height, image.width)


def _decode_into_array(
    images: Iterable[Encoded],
    count: int,
    what: object,
    fit: _TargetSize | None,
    schema: ImageSchema | None,
) -> np.ndarray:
    def read(encoded: Encoded) -> tuple[str, np.ndarray]:
        with _reporting_errors(encoded[0]):
            return encoded[0], _decode(encoded[1], fit, schema)

    if fit is not None:  # Even one image of a vast size takes long to make.
        check_size(count * math.prod(fit.size), what, SIZE_HINT)
    with ThreadPoolExecutor(4) as threads:
        remaining = iter(images)
        first = next(remaining)
        pixels, is_large = read(first)[1], math.prod(_size_of(first)) >= _THREADED_PIXELS
        x = allocate((count, *pixels.shape), pixels.dtype, what, SIZE_HINT)
        apply = threads.map if is_large else map
        batches = itertools.batched(remaining, 16, strict=False)
        rest = itertools.chain.from_iterable(apply(read, batch) for batch in batches)
        decoded = itertools.chain([(first[0], pixels)], rest)
        progress = tqdm(decoded, "Reading images", count, leave=False, delay=2, disable=None)
        for row, (name, pixels) in enumerate(progress):
            if (x.shape[3], pixels.shape[2]) == (1, 3):
                gray, x = x[:row], allocate((*x.shape[:3], 3), x.dtype, what, SIZE_HINT)
                x[:row] = gray
                del gray
            if pixels.shape[:2] != x.shape[1:3]:
                raise _SizesDiffer
            fits = pixels.shape[2] == x.shape[3] or (pixels.shape[2], x.shape[3]) == (1, 3)
            if pixels.dtype != x.dtype or not fits:
                raise UsageError(
                    f"{name} differs from {first[0]} in its depth, or in its number of bands "
                    f"or pages ({pixels.shape[2]} against {x.shape[3]}). Save every image alike."
                )
            x[row] = pixels
    return x


def _is_tiff(file: File) -> bool:
    return isinstance(file, Path) and file.suffix.lower() in (".tif", ".tiff")


@contextlib.contextmanager
def _reporting_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UsageError(f"{name} has more than {MAX_IMAGE_PIXELS:,} pixels. Shrink it.") from error
    except (ImportError, NotImplementedError) as error:
        fix = "Run `pip install imagecodecs`, which unpacks more kinds of TIFF."
        raise UsageError(f"{name} cannot be read ({error}). {fix}") from error
    except _DAMAGE as error:
        raise UsageError(f"{name} cannot be read as an image ({error}). Replace it.") from error


def _decode(file: File, fit: _TargetSize | None, schema: ImageSchema | None) -> np.ndarray:
    channels = schema.image[2] if schema else None
    is_format_1 = schema is not None and schema.format_1 and schema.bytes
    pixels = _scientific_tiff(file, channels) if _is_tiff(file) and not is_format_1 else None
    if pixels is None:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            if (is_format_1 and image.mode != "F") or (pixels := _deep_pixels(image, file)) is None:
                return _to_bytes(image, fit, channels)
    pixels = np.atleast_3d(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32))
    return resize_all(pixels[None], fit.size, file, framed=fit.framed)[0] if fit else pixels


def _scientific_tiff(file: File, channels: int | None) -> np.ndarray | None:
    """Every page and band as a channel; None for a picture that Pillow reads in full."""
    import tifffile

    with contextlib.suppress(tifffile.TiffFileError), tifffile.TiffFile(file) as tiff:
        pages = [page for page in (frame.aspage() for frame in tiff.pages) if not page.is_reduced]
        if sum(page.size // page.samplesperpixel for page in pages) > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        page = pages[0]
        is_picture = len(pages) == 1 and page.dtype in (np.uint8, bool)
        if is_picture and not page.extrasamples:
            return None
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.predictor > 2:
            if len(pages) == 1 and (is_picture or page.samplesperpixel == 1):
                return None
            raise ValueError("its compression needs `pip install imagecodecs`")
        bands_last = (1, 2, 0) if page.axes[0] == "S" else range(page.ndim)
        pixels = np.dstack([each.asarray().transpose(*bands_last) for each in pages])
        # Writers call any fourth band transparency, but real transparency is mostly all or none.
        alpha = pixels[..., -1]
        may_be_alpha = is_picture and page.extrasamples[0] and channels != pixels.shape[2]
        is_alpha = may_be_alpha and alpha.max() == 255 and np.isin(alpha, (0, 255)).mean() > 0.5
        return None if is_alpha else pixels
    return None


def _deep_pixels(image: ImageFile.ImageFile, file: File) -> np.ndarray | None:
    """Returns the values of an image of more than 8 bits, or None for any other."""
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ValueError("it has several frames; save them as the pages of a .tif file")
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(image))
    if image.format != "PNG" or not str(layout := image.tile[0].args).endswith(";16B"):
        return None
    if not str(layout).startswith("RGB"):
        raise ValueError("it is 16-bit gray with transparency; save it without")
    # Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    high = np.asarray(image)
    with Image.open(file, formats=["PNG"]) as again:
        again.tile = [again.tile[0]._replace(args=f"{image.mode};16L")]
        return 256.0 * high + np.asarray(again)


def _to_bytes(image: Image.Image, fit: _TargetSize | None, channels: int | None) -> np.ndarray:
    """Converts a picture to 8-bit gray or RGB, upright and laid over white."""
    is_gray = Image.getmodebase(image.mode) == "L"
    if image.mode in ("P", "PA") and (colours := image.getpalette()):
        is_gray = colours[0::3] == colours[1::3] == colours[2::3]
    if fit is not None:  # JPEG decodes a large photograph faster at a fraction of its size.
        image.draft(None, (2 * max(fit.size),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # `convert` would clip 16-bit values rather than scale them.
        image = Image.fromarray(np.round(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != (mode := "L" if (channels == 1 if channels else is_gray) else "RGB"):
        image = image.convert(mode)
    if fit is not None:
        size = fitted_size(image.size[::-1], fit.size) if fit.framed else fit.size
        image = image.resize(size[::-1], Image.Resampling.BICUBIC)
    pixels = np.atleast_3d(np.asarray(image))
    return pad_to_frame(pixels, fit.size) if fit and fit.framed else pixels
