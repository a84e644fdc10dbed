"""What a study is: its settings, its presets and the module that carries it out."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sae_jax.errors import UsageError
from sae_jax.settings import Settings


@dataclasses.dataclass(frozen=True)
class Preset:
    """Named settings. `trials` holds what each row of a table changes in them."""

    about: str
    score: str
    """What it measured; docs/ gives the data and the hardware."""
    time: str
    settings: Mapping[str, Any]
    trials: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)


class Trial(NamedTuple):
    name: str
    settings: Any


class Outcome(NamedTuple):
    """What one trial showed."""

    columns: dict[str, Any]
    """Its scores and other cells of results.csv."""
    history: dict[str, Any]
    predictions: dict[str, Any]
    exhibits: dict[str, Any]
    findings: list[str]


@dataclasses.dataclass(frozen=True)
class Study:
    name: str
    summary: str
    settings: type[Settings]
    presets: Mapping[str, Preset]
    metric: str
    """Its scores are the columns `val_METRIC` and `test_METRIC`."""
    baseline: str

    @property
    def recipe(self) -> Any:
        """The module with this study's functions:

        - `load(source)`: the data;
        - `resolve(settings, data)`: settings with `auto` filled in, or a `UsageError`;
        - `baseline(settings)`: the settings of the plain method to compare with;
        - `plan(settings, data)`: the tasks to compute, by name;
        - `assemble(settings, results)`: the model's weights, from the results of those tasks;
        - `features(model, x)` and `predict(model, x)`: what a saved model computes;
        - `evaluate(model, results, data)`: the `Outcome`. Only this sees the test targets.
        """
        return importlib.import_module(f"sae_jax.studies.{self.name}.recipe")

    def trials(
        self,
        preset: str | None,
        only: Sequence[str],
        flags: Mapping[str, Any],
        points: Sequence[Mapping[str, Any]] = ({},),
    ) -> list[Trial]:
        """Every named trial at every point. A scan overrides a flag, and a flag the preset."""
        rows = self.rows(preset, only)
        return [
            Trial(name, self.settings(**{**row, **flags, **point}))
            for name, row in rows.items()
            for point in points
        ]

    def rows(self, preset: str | None, only: Sequence[str]) -> dict[str, dict[str, Any]]:
        """The settings of each named trial of a preset."""
        if preset is None:
            rows: dict[str, dict[str, Any]] = {"default": {}}
        elif preset in self.presets:
            chosen = self.presets[preset]
            named = chosen.trials or {preset: {}}
            rows = {name: {**chosen.settings, **changes} for name, changes in named.items()}
        else:
            known = ", ".join(self.presets)
            raise UsageError(f"{self.name} has no preset {preset!r}. Choose from {known}.")
        if unknown := [name for name in only if name not in rows]:
            raise UsageError(f"--only names {unknown[0]!r}, but the trials are {', '.join(rows)}.")
        return {name: row for name, row in rows.items() if name in only or not only}
