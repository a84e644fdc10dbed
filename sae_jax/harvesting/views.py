"""From the models and hooks that `learn` is given to views of harvested rows."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from sae_jax.data import Data, SelectedArray, Source
from sae_jax.data.source import split_name
from sae_jax.errors import UsageError, flag
from sae_jax.harvesting.harvest import harvest

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class _Place(NamedTuple):
    model: str | None
    hook: str | None
    """None is the model's usual one."""


def _listed(names: Names) -> list[str]:
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)] if Path(names).is_dir() else os.fspath(names).split(",")
    return [os.fspath(name) for name in names or ()]


def _places(models: list[str], hooks: list[str], target: str | None) -> dict[str, _Place]:
    """By the names of their views."""
    if target is not None:
        if len(models) > 1 or len(hooks) > 1 or hooks == [target]:
            raise UsageError(
                f"A transcoder predicts its {flag('target')} from one other {flag('hook')} of one "
                f"{flag('model')}."
            )
        hooks = [*(hooks or [f"{target}:input"]), target]
    if len(models) < 2:
        if len({*hooks}) < len(hooks):
            raise UsageError(f"{flag('hook')} names a module twice.")
        model = next(iter(models), None)
        return {hook: _Place(model, hook) for hook in hooks} or {"x": _Place(model, None)}
    if len(hooks) not in (0, 1, len(models)):
        raise UsageError(f"Give one {flag('hook')} for all {len(models)} models, or one for each.")
    found = dict[str, _Place]()
    for number, text in enumerate(models):
        name, model = (None, text) if Path(text).is_dir() else split_name(text)
        name = name or Path(model).resolve().name
        name += f"_{number + 1}" * (name in found)
        found[name] = _Place(model, hooks[number % len(hooks)] if hooks else None)
    return found


def harvested(
    source: Source,
    folder: str | os.PathLike[str] | None,
    heed: Callable[[], None],
    *,
    model: Names = None,
    hook: Names = None,
    target: str | None = None,
    **harvesting: object,
) -> Source:
    """The source of the activations. With no `model`, the hooks choose among those in the data."""
    hooks = hook.split(",") if isinstance(hook, str) else _listed(hook)
    places = _places(_listed(model), hooks, target)
    if source.data2 is not None or source.views:
        raise UsageError(
            f"{flag('model')} and {flag('hook')} give the views. Omit {flag('data2')} and "
            f"{flag('views')}."
        )
    shards = dict[str | None, Data | SelectedArray]()
    if not model:
        if unused := [n for n, value in harvesting.items() if value and n != "verbose"]:
            raise UsageError(f"{flag(unused[0])} is for harvesting. Give {flag('model')} too.")
        shards[None] = source.data
    reading = {name: getattr(source, name) for name in ("columns", "encoding", "header")}
    are_several = len({place.model for place in places.values()}) > 1
    for name, (own, _) in places.items():
        if own is not None and own not in shards:
            wanted = [place.hook for place in places.values() if place.model == own and place.hook]
            out = Path(folder, name) if folder and are_several else folder
            given = {"hook": wanted, "heed": heed, **reading, **harvesting}
            shards[own] = harvest(own, source.data, out, **given)  # type: ignore[arg-type]
    views = {n: SelectedArray(shards[m], h) if h else shards[m] for n, (m, h) in places.items()}  # type: ignore[arg-type]
    source = dataclasses.replace(source, columns=(), encoding=None, header=None)
    if len(views) > 1 and target is None:
        return dataclasses.replace(source, data="digits", views=views)
    return dataclasses.replace(source, **dict(zip(("data", "data2"), views.values(), strict=False)))  # type: ignore[arg-type]
