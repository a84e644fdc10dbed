"""The flags that say where the data is and how to read it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import numpy.typing as npt

from sae_jax.buckets.addresses import locate
from sae_jax.errors import UsageError

Data = str | os.PathLike[str] | npt.ArrayLike | tuple[object, object] | Mapping[str, object]
"""A name, a path, an array or data frame, a pair (x, y), or a mapping named like an .npz."""


@dataclass(frozen=True)
class Source:
    """`--data` and the flags that go with it, which docs/data.md describes."""

    data: Data = "digits"
    data2: Data | None = None
    label: str | None = None
    image_size: tuple[int, ...] | None = None
    decimal: str | None = None
    columns: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    id: str | None = None
    group: str | None = None
    header: bool | None = None
    encoding: str | None = None
    shrink: bool = False
    """Whether large images get a working size. A study decides that, and no flag."""

    def __post_init__(self) -> None:
        if isinstance(self.data, str) and not self.data:
            raise UsageError("--data is empty. Give the name of a set, such as digits, or a path.")
        for data in (self.data, self.data2):
            if isinstance(data, str | os.PathLike):
                locate(data)  # An address with a secret in it must reach no message.
        size = self.image_size
        if size is not None and (len(size) not in (1, 2) or min(size) < 1):
            raise UsageError("--image_size takes one positive number, or HEIGHT:WIDTH.")
        if self.decimal not in (None, "point", "comma"):
            raise UsageError(f"--decimal is point or comma, not {self.decimal!r}.")
        if isinstance(self.columns, str) or isinstance(self.ignore, str):
            raise UsageError('columns and ignore take lists of names, such as ["age"].')

    @property
    def named_columns(self) -> list[tuple[str, str]]:
        """Each flag that names a column, with that name."""
        named = [("label", self.label), ("id", self.id), ("group", self.group)]
        named += [("columns", name) for name in self.columns]
        named += [("ignore", name) for name in self.ignore]
        return [(flag, str(name)) for flag, name in named if name is not None]


def name_of(data: object) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else "the data"
