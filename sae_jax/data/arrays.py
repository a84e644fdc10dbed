"""The shapes and types that arrays of examples have, and checks of arrays and data frames."""

import numpy as np

from sae_jax.data.lazy import Array, row_blocks
from sae_jax.data.limits import allocate, check_size
from sae_jax.errors import UsageError


def example_type(x: Array) -> np.dtype[np.generic]:
    """Returns the type that `as_examples` gives `x`, or raises if `x` cannot be examples."""
    if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
        raise UsageError(f"The examples must be real numbers, but their type is {x.dtype}.")
    if x.ndim not in (2, 3, 4) or 0 in x.shape[1:]:
        raise UsageError(
            f"The examples have shape {x.shape}. Reshape them to (n, columns), "
            "(n, height, width) or (n, height, width, channels)."
        )
    if x.ndim > 2:
        return np.dtype("u1" if x.dtype == np.uint8 else "f4")
    return np.dtype("f4" if "float" in x.dtype.name and x.dtype.itemsize <= 4 else "f8")


def as_examples(array: object) -> np.ndarray:
    """Returns `array` as (n, height, width, channels) images or an (n, columns) table.

    Images of bytes stay bytes, and other images become float32 in their own units. Tables become
    float64, or float32 if they are no wider. An array that already conforms is not copied.
    """
    try:
        x = np.asarray(array)
        x = x.astype(np.float64) if x.dtype == object else x
    except ValueError as error:
        raise UsageError(f"The examples must be numbers, all in one shape: {error}") from error
    dtype = example_type(x)
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        x = np.moveaxis(x, 1, -1)
    if x.dtype != dtype:
        check_size(x.size * dtype.itemsize, "The examples")
    with np.errstate(over="ignore"):  # `check_finite` reports what float32 cannot hold.
        return np.ascontiguousarray(x, dtype)


def is_tabular(raw: object) -> bool:
    """Whether this is a data frame, a series, or a matrix that holds text."""
    if isinstance(raw, Array):
        return raw.dtype.kind in "OSU" and raw.ndim in (1, 2)
    return hasattr(raw, "columns") or hasattr(raw, "to_frame")


def check_finite(x: np.ndarray, what: str) -> None:
    """Raises on an infinity, or on a NaN in images. In a table, NaN is a missing value."""
    is_good = np.isfinite if x.ndim == 4 else lambda block: ~np.isinf(block)
    if x.dtype.kind == "f" and not all(is_good(x[span]).all() for span in row_blocks(x)):
        row = is_good(x).reshape(len(x), -1).all(axis=1).argmin()
        raise UsageError(
            f"{what} has {'a NaN or ' * (x.ndim == 4)}an infinity in example {row} (counting from "
            "0). Remove such examples or fill in their values."
        )


def is_reordered(first: object, second: object) -> bool:
    """Whether two data frames have the same index in different orders."""
    left, right = getattr(first, "axes", None), getattr(second, "axes", None)
    return bool(left and right and not left[0].equals(right[0]) and left[0].isin(right[0]).all())


def stack_columns(columns: list[np.ndarray]) -> np.ndarray:
    """Like `np.column_stack`, but faster for long columns, and within the size limit."""
    x = allocate((len(columns[0]), len(columns)), np.float64, "The table")
    for start in range(0, len(x), 4096):  # A block at a time stays in the cache.
        x[start : start + 4096] = np.array([c[start : start + 4096] for c in columns]).T
    return x


def without_index(raw: object) -> object:
    return raw.reset_index(drop=True) if hasattr(raw, "reset_index") else raw
