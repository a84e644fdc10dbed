"""Presets: named sets of settings, each with one or more named trials."""

import dataclasses
from collections.abc import Mapping, Sequence

from sae_jax.errors import UsageError, flag

Changes = Mapping[str, object]


@dataclasses.dataclass(frozen=True)
class Preset:
    about: str
    score: str
    """The score that it reached. docs/ gives the data and the hardware."""
    time: str
    settings: Changes
    trials: Mapping[str, Changes] = dataclasses.field(default_factory=dict)
    """What each named trial changes in `settings`. If this is empty, there is one trial."""


def named_trials(
    presets: Mapping[str, Preset], preset: str | None, only: Sequence[str] = ()
) -> dict[str, Changes]:
    """The settings of each trial of a preset, or of those in `only`, by the trial's name."""
    rows: dict[str, Changes] = {"default": {}}
    if preset is not None:
        if preset not in presets:
            raise UsageError(f"There is no preset {preset!r}. Choose from {', '.join(presets)}.")
        chosen = presets[preset]
        named = chosen.trials or {preset: {}}
        rows = {name: {**chosen.settings, **changes} for name, changes in named.items()}
    if unknown := [name for name in only if name not in rows]:
        raise UsageError(
            f"{flag('only')} names {unknown[0]!r}, but the trials are {', '.join(rows)}."
        )
    return {name: row for name, row in rows.items() if name in only or not only}
