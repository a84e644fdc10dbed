"""One setting: its declaration, and the checks on its values."""

import dataclasses
import functools
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from sae_jax.errors import UsageError, flag

Value = bool | int | float | str | tuple[int, ...] | tuple[float, ...] | tuple[str, ...] | None
"""What a setting holds. None is `auto`."""

AUTO = "auto"
_BOUNDS: dict[str, Callable[[float, float], bool]] = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a word"}
_ACCEPTED: dict[type, type] = {int: numbers.Integral, float: numbers.Real, bool: bool, str: str}


class ComponentChoices(Protocol):
    """The components that a setting chooses among."""

    @property
    def names(self) -> tuple[str, ...]: ...
    def add(self, kind: type) -> str: ...
    def specs(self, name: str) -> Mapping[str, SettingSpec]: ...


def setting(
    default: Value,
    help: str = "",
    *,
    traced: bool = False,
    choices: tuple[str, ...] = (),
    among: ComponentChoices | None = None,
    naming: Callable[[object], object] | None = None,
    **bounds: float,
) -> Any:
    """Declare a field of a learner, an objective or an encoder as a setting.

    The setting becomes a flag and a keyword of `run`, can be scanned, and is saved with the model.
    The field's annotation gives its type: `bool`, `int`, `float`, `str`, or a tuple of one of them.

    Args:
        default: The value that is used when none is given.
        help: The sentence that `--help` shows.
        traced: Whether trials that differ only in this setting share one compilation. The value
            then arrives as a JAX scalar, so it cannot set a shape or choose a Python branch.
        choices: The only values that a `str` setting may take.
        among: The registry of learners, objectives or encoders whose names it takes.
        naming: A function that turns a Python object, such as a path, into the setting's value.
        **bounds: Limits on a number: `at_least`, `above`, `at_most` or `below`.

    Returns:
        A dataclass field, to assign in the body of the class.
    """
    declaration = {"help": help, "traced": traced, "own_choices": choices, "among": among}
    declaration |= {"naming": naming, "bounds": bounds}
    return dataclasses.field(default=default, metadata={"setting": declaration})


@dataclasses.dataclass(frozen=True)
class SettingSpec:
    """One setting's name, type and declaration. It parses and checks the setting's values."""

    name: str
    default: Value
    kind: type
    per_layer: bool = False
    optional: bool = False
    allows_single: bool = False
    """Whether a per-layer setting holds a single value as it is, and not in a tuple."""
    help: str = ""
    traced: bool = False
    own_choices: tuple[str, ...] = ()
    among: ComponentChoices | None = None
    naming: Callable[[object], object] | None = None
    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    def choices(self) -> tuple[str, ...]:
        return (*(self.among.names if self.among else ()), *self.own_choices)

    @property
    def component_specs(self) -> dict[str, Mapping[str, SettingSpec]]:
        """The settings of each component that this setting can name."""
        return {name: self.among.specs(name) for name in self.among.names} if self.among else {}

    @property
    def allowed(self) -> str:
        """The values it takes, in words."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        limits = (f"{name.replace('_', ' ')} {limit:,}" for name, limit in self.bounds.items())
        words = f"{_KIND_NAMES[self.kind]} {' and '.join(limits)}".strip()
        return f"{words}, or one per layer joined by colons" if self.per_layer else words

    def parse(self, text: str) -> Value:
        """The checked value that command-line text stands for."""
        if self.optional and text.strip().lower() == AUTO:
            return None
        try:
            parts = text.split(":") if self.per_layer else [text]
            return self.check([self._parse_one(part.strip()) for part in parts])
        except ValueError, KeyError:
            raise self._refusal(text) from None

    def check(self, value: object) -> Value:
        """`value` in its canonical Python type. A component's class becomes its name."""
        if self.optional and (value is None or (isinstance(value, str) and value == AUTO)):
            return None
        if self.among and isinstance(value, type):
            return self.among.add(value)
        value = self.naming(value) if self.naming else value
        items = list(value) if isinstance(value, list | tuple) else [value]
        items = [np.asarray(i).item() if getattr(i, "shape", None) == () else i for i in items]
        is_right_length = len(items) == 1 or (len(items) > 1 and self.per_layer)
        if not (is_right_length and all(map(self._allows, items))):
            raise self._refusal(show(value))
        is_tuple = self.per_layer and (len(items) > 1 or not self.allows_single)
        return tuple(map(self.kind, items)) if is_tuple else self.kind(items[0])

    def _parse_one(self, text: str) -> Value:
        if self.kind is bool:
            return _BOOLEANS[text.lower()]
        if self.choices and text not in self.choices:
            return {choice.lower(): choice for choice in self.choices}[text.lower()]
        if self.kind is int and float(text).is_integer():
            return int(float(text))
        return self.kind(text)

    def _allows(self, item: object) -> bool:
        if not isinstance(item, _ACCEPTED[self.kind]):
            return False
        if isinstance(item, str):
            return item in self.choices or not self.choices
        number = typing.cast(float, item)
        within = all(_BOUNDS[name](number, limit) for name, limit in self.bounds.items())
        return within and math.isfinite(number)

    def _refusal(self, text: str) -> UsageError:
        own = f", or a class of your own (see {flag('plugin')})" if self.among else ""
        return UsageError(f"{flag(self.name)}={text} is not possible: give {self.allowed}{own}.")


def _spec_of(field: dataclasses.Field[Value]) -> SettingSpec | None:
    if (default := field.default) is dataclasses.MISSING:
        return None
    kind: object = field.type
    if isinstance(kind, str):  # The annotation is only text, so the default has to tell the type.
        kind = type(default)
        if type(default) is tuple:
            kind = types.GenericAlias(tuple, type(default[0]))
    optional = type(None) in typing.get_args(kind)
    kind, *others = typing.get_args(kind) if isinstance(kind, types.UnionType) else [kind]
    allows_single = any(typing.get_origin(other) is tuple for other in others)
    per_layer = allows_single or typing.get_origin(kind) is tuple
    kind = typing.get_args(kind)[0] if per_layer and not allows_single else kind
    if not isinstance(kind, type) or kind not in _ACCEPTED:
        return None
    declaration = field.metadata.get("setting", {})
    return SettingSpec(field.name, default, kind, per_layer, optional, allows_single, **declaration)


def _declared(kind: type) -> dict[str, SettingSpec]:
    """The settings of a dataclass: its fields that have a default and a plain type."""
    found = filter(None, map(_spec_of, dataclasses.fields(kind)))
    return {spec.name: spec for spec in found}


declared_settings: Callable[[type], dict[str, SettingSpec]] = functools.cache(_declared)


def show(value: object) -> str:
    """A value as it is written on the command line."""
    if value is None:
        return AUTO
    if isinstance(value, list | tuple):
        return ":".join(map(show, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
