"""Declare a setting once; flags, scans, checks and the reference page derive from it."""

import dataclasses
import difflib
import functools
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from sae_jax.errors import UsageError

AUTO = "auto"
_BOUNDS: dict[str, Callable[[Any, float], bool]] = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a word"}
_ACCEPTED: dict[type, type] = {int: numbers.Integral, float: numbers.Real, bool: bool, str: str}


def setting(
    default: Any, help: str, *, traced: bool = False, choices: tuple[str, ...] = (), **bounds: float
) -> Any:
    """A dataclass field with its help, bounds (`at_least`, `above`, `at_most`, `below`) or choices.

    Trials that differ only in traced settings share one compilation.
    """
    metadata = {"help": help, "traced": traced, "choices": choices, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that is known of one setting."""

    name: str
    default: Any
    kind: type
    per_layer: bool
    optional: bool
    help: str
    traced: bool
    choices: tuple[str, ...]
    bounds: Mapping[str, float]

    @property
    def allowed(self) -> str:
        """The values it takes, in words."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        limits = (f"{name.replace('_', ' ')} {limit:,}" for name, limit in self.bounds.items())
        words = f"{_KIND_NAMES[self.kind]} {' and '.join(limits)}".strip()
        return f"{words}, or one per layer joined by colons" if self.per_layer else words

    def parse(self, text: str) -> Any:
        """The checked value that command-line text stands for."""
        if self.optional and text.strip().lower() == AUTO:
            return None
        try:
            return self.check([self._parse_one(part.strip().lower()) for part in text.split(":")])
        except (ValueError, KeyError):
            raise self._refusal(text) from None

    def check(self, value: Any) -> Any:
        """`value` in its canonical Python type."""
        if value is None and self.optional:
            return None
        items = list(value) if isinstance(value, list | tuple) else [value]
        items = [item.item() if hasattr(item, "item") else item for item in items]
        if not items or (len(items) > 1 and not self.per_layer) or not all(map(self._fits, items)):
            raise self._refusal(show(value))
        return tuple(map(self.kind, items)) if self.per_layer else self.kind(items[0])

    def _parse_one(self, text: str) -> Any:
        if self.kind is bool:
            return _BOOLEANS[text]
        if self.kind is int and float(text).is_integer():
            return int(float(text))
        return self.kind(text)

    def _fits(self, item: Any) -> bool:
        if not isinstance(item, _ACCEPTED[self.kind]):
            return False
        if self.choices:
            return item in self.choices
        within = all(_BOUNDS[name](item, limit) for name, limit in self.bounds.items())
        return within and math.isfinite(typing.cast(float, item))

    def _refusal(self, text: str) -> UsageError:
        return UsageError(f"--{self.name}={text} is not possible: give {self.allowed}.")


class Picked(NamedTuple):
    """The settings that one stage may read, split by how the compiler sees them."""

    static: dict[str, Any]
    traced: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Base of every study's settings. An instance always holds allowed values."""

    seed: int = setting(0, "Seed of every random choice.", traced=True, at_least=0, below=2**31)
    train_size: int | None = setting(None, "Use only the first N training examples.", at_least=2)

    def __post_init__(self) -> None:
        for name, spec in specs(type(self)).items():
            object.__setattr__(self, name, spec.check(getattr(self, name)))

    @classmethod
    def spec(cls, name: str) -> Spec:
        known = specs(cls)
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else "See --help for the list."
            raise UsageError(f"There is no setting named {name!r}. {hint}")
        return known[name]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def fill(self, **defaults: Any) -> Self:
        """Give values to the settings that were left on `auto`."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.replace(**unset)

    def pick(self, *names: str, **replaced: Any) -> Picked:
        """The named settings, and others with a value of the stage's own (one layer's, say)."""
        values = {name: getattr(self, name) for name in names} | replaced
        traced = {name for name, spec in specs(type(self)).items() if spec.traced}
        return Picked(
            static={name: value for name, value in values.items() if name not in traced},
            traced={name: value for name, value in values.items() if name in traced},
        )

    def to_json(self) -> dict[str, Any]:
        values = vars(self).items()
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values}


def _specs(settings: type) -> dict[str, Spec]:
    """The settings of a class, in the order of their declaration."""
    found = {}
    for field in dataclasses.fields(settings):
        kind: Any = field.type
        optional = isinstance(kind, types.UnionType)
        kind = typing.get_args(kind)[0] if optional else kind
        per_layer = typing.get_origin(kind) is tuple
        kind = typing.get_args(kind)[0] if per_layer else kind
        found[field.name] = Spec(
            field.name, field.default, kind, per_layer, optional, **field.metadata
        )
    return found


specs: Callable[[type], dict[str, Spec]] = functools.cache(_specs)


def show(value: Any) -> str:
    """A value as it is written on the command line."""
    if value is None:
        return AUTO
    if isinstance(value, list | tuple):
        return ":".join(map(show, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
