"""Harvest the models and hooks that `learn` is given, and make a view of each."""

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


class _HookPoint(NamedTuple):
    model: str | None
    hook: str | None
    """None stands for the model's default hook."""


def _as_list(names: Names) -> list[str]:
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)] if Path(names).is_dir() else os.fspath(names).split(",")
    return [os.fspath(name) for name in names or ()]


def _hook_points(models: list[str], hooks: list[str], target: str | None) -> dict[str, _HookPoint]:
    """Each view's model and hook, by the view's name."""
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
        return {hook: _HookPoint(model, hook) for hook in hooks} or {"x": _HookPoint(model, None)}
    if len(hooks) not in (0, 1, len(models)):
        raise UsageError(f"Give one {flag('hook')} for all {len(models)} models, or one for each.")
    found = dict[str, _HookPoint]()
    for number, text in enumerate(models):
        name, model = (None, text) if Path(text).is_dir() else split_name(text)
        name = name or Path(model).resolve().name
        name = f"{name}_{number + 1}" if name in found else name
        found[name] = _HookPoint(model, hooks[number % len(hooks)] if hooks else None)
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
    """Return a source of activations. With no `model`, hooks choose among the data's columns."""
    hooks = hook.split(",") if isinstance(hook, str) else _as_list(hook)
    points = _hook_points(_as_list(model), hooks, target)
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
    are_several = len({point.model for point in points.values()}) > 1
    for name, (model_name, _) in points.items():
        if model_name is not None and model_name not in shards:
            wanted = [h for m, h in points.values() if m == model_name and h]
            out = Path(folder, name) if folder and are_several else folder
            given = {"hook": wanted, "heed": heed, **reading, **harvesting}
            shards[model_name] = harvest(model_name, source.data, out, **given)  # type: ignore[arg-type]
    views = {n: SelectedArray(shards[m], h) if h else shards[m] for n, (m, h) in points.items()}  # type: ignore[arg-type]
    source = dataclasses.replace(source, columns=(), encoding=None, header=None)
    if len(views) > 1 and target is None:
        # `data` goes back to its default, as `views` requires.
        return dataclasses.replace(source, data="digits", views=views)
    return dataclasses.replace(source, **dict(zip(("data", "data2"), views.values(), strict=False)))  # type: ignore[arg-type]
