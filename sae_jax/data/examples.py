"""The one convention for arrays of examples."""

import numpy as np
import numpy.typing as npt

from sae_jax.data.limits import row_blocks
from sae_jax.errors import UsageError


def as_examples(array: npt.ArrayLike) -> np.ndarray:
    """Returns `array` as (n, height, width, channels) images or an (n, columns) table.

    Only the dtype and shape decide, never the values, so that training data and later inputs
    scale alike. Images of bytes stay bytes, and other images become float32 in their own units.
    Tables become float64 unless they are float32. An array that already conforms is not copied.
    """
    try:
        examples = np.asarray(array)
        if examples.dtype == object:
            examples = examples.astype(np.float64)
    except ValueError as error:
        raise UsageError(f"The examples must be numbers, all in one shape: {error}") from error
    shape, dtype = example_layout(examples.shape, examples.dtype)
    if _is_channels_first(examples.shape):
        examples = np.moveaxis(examples, 1, -1)
    with np.errstate(over="ignore"):  # `check_finite` reports what float32 cannot hold.
        return np.ascontiguousarray(examples.reshape(shape), dtype)


def example_layout(shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype that `as_examples` gives to an array of this shape and dtype."""
    if dtype.kind not in "biuf":
        raise UsageError(f"The examples must be real numbers, but their type is {dtype}.")
    if len(shape) not in (2, 3, 4) or 0 in shape[1:]:
        raise UsageError(
            f"The examples have shape {shape}. Reshape them to (n, columns), "
            "(n, height, width) or (n, height, width, channels)."
        )
    if len(shape) == 2:
        is_single = dtype.kind == "f" and dtype.itemsize == 4
        return shape, np.dtype(np.float32 if is_single else np.float64)
    if len(shape) == 3:
        shape = (*shape, 1)
    elif _is_channels_first(shape):
        shape = (shape[0], shape[2], shape[3], shape[1])
    return shape, np.dtype(np.uint8 if dtype == np.uint8 else np.float32)


def _is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4


def check_finite(examples: np.ndarray, what: str) -> None:
    if examples.dtype.kind != "f":
        return
    start = 0
    for block in row_blocks(examples):
        finite = np.isfinite(block)
        if not finite.all():
            row = start + np.argwhere(~finite)[0, 0]
            raise UsageError(
                f"{what} has a NaN or an infinity in example {row} (counting from 0). "
                "Remove such examples or fill in their values."
            )
        start += len(block)


def halves(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views of the left and right halves. The middle column of an odd width goes right."""
    middle = images.shape[2] // 2
    if middle == 0:
        raise UsageError("Images one pixel wide have no halves. Give two views as x and y.")
    return images[:, :, :middle], images[:, :, middle:]
