"""The JSON files of a run, as this release writes them."""

from typing import NotRequired, TypedDict

from sae_jax.data import DataDescription
from sae_jax.data.harvested import Origin
from sae_jax.settings import Value

FORMAT_VERSION = 2
Cell = Value
"""One cell of a table."""
Values = dict[str, Value]
Code = dict[str, str]
"""A digest of this package's source, and of each plug-in in use."""
TrialId = int | str
"""A trial's number, or a baseline's path below `models/`."""


class TrialRecord(TypedDict):
    """A trial as config.json lists it, finished or not."""

    name: str
    settings: Values
    """As the command gave them, with None for `auto`."""
    resolved: Values
    """With `auto` filled in. These and the name are the trial's identity."""
    baselines: dict[str, str]
    """By name, the folder below `models/` of each of its baselines."""


class CommandRecord(TypedDict):
    """What the user asked for."""

    preset: str | None
    flags: Values
    scanned: list[str]


class RunConfig(CommandRecord):
    """config.json."""

    study: str
    x64: bool
    metric: str
    task: list[str]
    """The settings that decide which problem a trial solves."""
    test_folds: int
    settings: Values
    data: DataDescription
    classes: list[str | int | bool]
    code: Code
    versions: dict[str, str]
    devices: list[str]
    trials: list[TrialRecord]


class ResultRecord(TypedDict):
    """result.json."""

    trial: TrialId
    name: str
    status: str
    """`ok`, `diverged` or `unconverged`."""
    columns: dict[str, Cell]
    fold_scores: list[float | None]
    """The validation score inside each test fold."""
    findings: list[str]
    settings: Values
    code: Code


class ModelRecord(TypedDict):
    """model.json."""

    study: str
    settings: Values
    classes: list[str | int | bool]
    schemas: list[dict[str, object]]
    plugins: Code
    x64: bool
    origin: NotRequired[Origin]
    """Where its rows were harvested."""
    views: NotRequired[list[str]]
    """A name for each schema."""
