"""The flags that say where the data is and how to read it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy.typing as npt

from sae_jax.buckets.addresses import locate
from sae_jax.errors import UsageError

Data = str | os.PathLike[str] | npt.ArrayLike | tuple[object, object] | Mapping[str, object]
"""A name, a path, an array or data frame, a pair (x, y), or a mapping named like an .npz."""
TRANSFORMS = ("log", "clr")
_IN_MEMORY = "the data"


@dataclass(frozen=True)
class SelectedArray:
    """One array, or one column of vectors, of data that has several."""

    data: Data
    column: str


@dataclass(frozen=True)
class Source:
    """Where the data is, and how to read it. Each field is the flag of the same name.

    Args:
        data: A set's name, a path, an array, a data frame, a pair `(x, y)`, or a mapping of arrays
            that are named as in an `.npz` file.
        data2: A second view of the same samples, in any of those forms.
        label: The column of labels. By default, the one named `label`, `class` or `target`.
        image_size: Resize every image to `(side,)` or `(height, width)`.
        decimal: `"point"` or `"comma"`, for a text file that could be read either way.
        columns: Use only these columns as features.
        ignore: Leave these columns out.
        id: The column that names each row.
        group: A column. Rows that share its value stay in one split.
        header: Whether the first row names the columns. By default, this is detected.
        encoding: The encoding of a text file that is not UTF-8.
        include: Columns that are features even if they look like ids or free text.
        views: Any number of views, in place of `data` and `data2`: a mapping from names to data,
            or a list of `PATH` or `NAME=PATH`.
        sheet: A table about the samples, which is joined to them by id.
        transpose: Whether the samples are in columns. By default, a sheet's ids or a model's
            column names decide.
        confounds: Columns whose effect is regressed out of every view.
        transform: `"log"` or `"clr"` (centred log-ratio) for every view, or a mapping from the
            names of views to these.

    Raises:
        UsageError: If a path is empty, or an option is not valid.
    """

    data: Data | SelectedArray = "digits"
    data2: Data | SelectedArray | None = None
    label: str | None = None
    image_size: tuple[int, ...] | None = None
    decimal: str | None = None
    columns: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    id: str | None = None
    group: str | None = None
    header: bool | None = None
    encoding: str | None = None
    include: tuple[str, ...] = ()
    views: Mapping[str, Data | SelectedArray] | Sequence[str | os.PathLike[str]] = ()
    sheet: Data | None = None
    transpose: bool | None = None
    confounds: Sequence[str] = ()
    transform: str | Sequence[str] | Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if any(isinstance(names, str) for names in (self.columns, self.ignore, self.include)):
            raise UsageError('columns, ignore and include take lists of names, such as ["age"].')
        if isinstance(self.confounds, str):
            object.__setattr__(self, "confounds", self.confounds.split(","))
        for data in (*self.inputs.values(), self.sheet):
            data = data.data if isinstance(data, SelectedArray) else data
            if isinstance(data, str) and not data:
                raise UsageError("A path is empty. Give a file, a folder or a set such as digits.")
            if isinstance(data, str | os.PathLike):
                locate(data)  # An address with a secret in it must reach no message.
        size = self.image_size
        if size is not None and (len(size) not in (1, 2) or min(size) < 1):
            raise UsageError("--image_size takes one positive number, or HEIGHT:WIDTH.")
        if self.decimal not in (None, "point", "comma"):
            raise UsageError(f"--decimal is point or comma, not {self.decimal!r}.")

    @property
    def inputs(self) -> dict[str, Data | SelectedArray]:
        """The data of each view, by the view's name."""
        if not self.views:
            return {"x": self.data} | ({} if self.data2 is None else {"y": self.data2})
        if self.data2 is not None or not (isinstance(self.data, str) and self.data == "digits"):
            raise UsageError("--views names every view. Omit --data and --data2.")
        if isinstance(self.views, Mapping):
            return {str(name): data for name, data in self.views.items()}
        return {**named_paths(self.views)}

    @property
    def name(self) -> str:
        """What messages call the data. Views in files are written as `--views` takes them."""
        if not self.views:
            return name_of(self.data)
        places = {name: name_of(data) for name, data in self.inputs.items()}
        if _IN_MEMORY in places.values():
            return ", ".join(places)
        if len(distinct := {*places.values()}) == 1:
            return distinct.pop()
        return ",".join(f"{name}={place}" for name, place in places.items())

    @property
    def transforms(self) -> dict[str | None, str]:
        """The transform of each view. The key None stands for every view that is not named."""
        given = self.transform.split(",") if isinstance(self.transform, str) else self.transform
        found = dict(given.items() if isinstance(given, Mapping) else map(split_name, given or ()))
        if odd := [kind for kind in found.values() if kind not in TRANSFORMS]:
            raise UsageError(f"--transform is {' or '.join(TRANSFORMS)}, not {odd[0]!r}.")
        if odd := [name for name in found if name is not None and name not in self.inputs]:
            raise UsageError(
                f"--transform: the views are {', '.join(self.inputs)}, not {odd[0]!r}."
            )
        return found  # type: ignore[return-value]

    @property
    def named_columns(self) -> list[tuple[str, str]]:
        """Each flag that names a column, with that name."""
        named = [("label", self.label), ("id", self.id), ("group", self.group)]
        lists = "columns", "ignore", "include", "confounds"
        named += [(flag, name) for flag in lists for name in vars(self)[flag]]
        return [(flag, str(name)) for flag, name in named if name is not None]


def split_name(text: str) -> tuple[str | None, str]:
    """The two sides of `NAME=VALUE`, in which the name is optional."""
    name, value = re.fullmatch(r"(?s)(?:(\w[\w .:-]*)=)?(.*)", text).groups()  # type: ignore[union-attr]
    return name, value


def named_paths(texts: str | Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    """Parses `NAME=PATH` items into a mapping. A bare path is named after its stem."""
    found: dict[str, str] = {}
    for text in texts.split(",") if isinstance(texts, str) else texts:
        name, path = split_name(os.fspath(text))
        locate(path)
        if (name := name or PurePath(path).name.partition(".")[0]) in found:
            raise UsageError(f"Two views are named {name!r}. Write each as NAME=PATH.")
        found[name] = path
    return found


def name_of(data: object) -> str:
    data = data.data if isinstance(data, SelectedArray) else data
    return os.fspath(data) if isinstance(data, str | os.PathLike) else _IN_MEMORY
