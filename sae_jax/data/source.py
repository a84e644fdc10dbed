"""The flags that say where the data is and how to read it."""

import dataclasses

from sae_jax.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Source:
    """`--data`, `--data2`, `--label`, `--image_size` and `--decimal`."""

    data: str = "digits"
    """The name of a set, `tfds:NAME`, or a path."""
    data2: str | None = None
    """The file that holds the second view."""
    label: str | None = None
    """The label column of a CSV file."""
    image_size: tuple[int, ...] | None = None
    """Resize every image: one value for a square, or height and width."""
    decimal: str | None = None
    """`point` or `comma`, for a CSV file whose numbers could be read either way."""

    def __post_init__(self) -> None:
        if not self.data:
            raise UsageError("--data is empty. Give the name of a set, such as digits, or a path.")
        size = self.image_size
        if size is not None and (len(size) not in (1, 2) or min(size) < 1):
            raise UsageError("--image_size takes one positive number, or HEIGHT:WIDTH.")
        if self.decimal not in (None, "point", "comma"):
            raise UsageError(f"--decimal is point or comma, not {self.decimal!r}.")

    @property
    def height_width(self) -> tuple[int, int] | None:
        if self.image_size is None:
            return None
        return self.image_size[0], self.image_size[-1]
