"""The base of every study's settings, and of the small frozen configs that stages take."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import jax

from sae_jax.errors import UsageError, flag
from sae_jax.settings.spec import SettingSpec, Value, declared_settings, setting, show

Scalar = float | jax.Array
"""A traced setting: a number while planning, and a JAX scalar inside a compiled program."""

_Static = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


def not_none[T](value: T | None) -> T:
    """Narrow the type of a setting whose `auto` has already been filled in."""
    assert value is not None, "the settings are not resolved"
    return value


@dataclasses.dataclass(frozen=True)
class Settings:
    """A study's settings. Their values are checked whenever an instance is made."""

    steps: ClassVar[Mapping[str, str]] = {}
    """The names of each step's settings, for `--help` and the reference."""

    options: Mapping[str, Value] = dataclasses.field(default_factory=dict)
    """The settings that learners, objectives and encoders declare. They read as attributes too."""
    seed: int = setting(0, "Seed of every random choice.", traced=True, at_least=0, below=2**31)
    train_size: int | None = setting(None, "Use only the first N training examples.", at_least=2)

    def __post_init__(self) -> None:
        for name, spec in declared_settings(type(self)).items():
            object.__setattr__(self, name, spec.check(getattr(self, name)))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if not name.startswith("_") and name != "options" and name in self.specs():
                return self.options.get(name, self.spec(name).default)
            raise AttributeError(f"There is no setting named {name!r}.")

    @classmethod
    def specs(cls) -> dict[str, SettingSpec]:
        """The study's own settings, and then those of every component that it can use."""
        found = dict(declared_settings(cls))
        for chooser in declared_settings(cls).values():
            for specs in chooser.component_specs.values():
                found |= {name: spec for name, spec in specs.items() if name not in found}
        return found

    @classmethod
    def by_step(cls) -> dict[str, list[SettingSpec]]:
        """The settings by step. Those of components come last, and name the ones that use them."""
        own = declared_settings(cls)
        steps = {step: [own[name] for name in names.split()] for step, names in cls.steps.items()}
        for chooser in own.values():
            components = chooser.component_specs
            for name, spec in cls.specs().items():
                users = [user for user, specs in components.items() if name in specs]
                if users and all(name != other.name for step in steps.values() for other in step):
                    about = f"{spec.help} For {', '.join(users)}.".strip()
                    theirs = steps.setdefault(f"Of one {chooser.name} or another", [])
                    theirs.append(dataclasses.replace(spec, help=about))
        return steps

    @classmethod
    def spec(cls, name: str) -> SettingSpec:
        specs = declared_settings(cls) if name in declared_settings(cls) else cls.specs()
        if name not in specs:
            close = difflib.get_close_matches(name, specs, n=1)
            hint = f"Did you mean {close[0]}?" if close else "The reference lists them."
            raise UsageError(f"There is no setting named {name!r}. {hint}")
        return specs[name]

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        """Make settings from values by name. A component shares a name that the study also has."""
        own, theirs = declared_settings(cls), dict[str, SettingSpec]()
        for name, chooser in own.items():
            if chooser.among:
                choice = chooser.check(values.get(name, chooser.default))
                theirs |= chooser.among.specs(str(choice))
                values = {**values, name: choice}
        checked = {name: spec.default for name, spec in theirs.items()} | {
            name: (theirs.get(name) or cls.spec(name)).check(value)
            for name, value in values.items()
        }
        options = {name: value for name, value in checked.items() if name not in own}
        return cls(options, **{name: checked[name] for name in checked if name in own})  # type: ignore[arg-type]

    @property
    def values(self) -> dict[str, Value]:
        return {name: getattr(self, name) for name in declared_settings(type(self))} | dict(
            self.options
        )

    def replace(self, **changes: object) -> Self:
        return self.of({**self.values, **changes})

    def fill(self, **defaults: object) -> Self:
        """Give values to the settings that were left on `auto`."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.replace(**unset) if unset else self

    def named(self, name: str) -> str:
        """A setting with its value, for a message."""
        return f"{flag(name)}={show(getattr(self, name))}"


def traced() -> Any:
    """Declare a field of a `Config` in which trials may differ and still share a compilation."""
    return dataclasses.field(metadata={"traced": True})


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(traced, dataclasses.field)
)
class Config:
    """The settings that one stage reads. Each subclass is a frozen dataclass and a pytree.

    Its leaves are its `traced` fields, and those of the configs inside it. All else is static.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    @classmethod
    def of(cls, settings: object, **own: object) -> Self:
        """Fill each field from the setting of the same name, unless `own` gives it."""
        names = [field.name for field in _fields(cls) if field.name not in own]
        return cls(**{name: getattr(settings, name) for name in names}, **own)

    def replace(self, **changes: object) -> Self:
        return self.of(self, **changes)

    def _flatten(self) -> tuple[list[object], _Static]:
        values = {field.name: getattr(self, field.name) for field in _fields(type(self))}
        names = tuple(
            field.name
            for field in _fields(type(self))
            if field.metadata.get("traced") or isinstance(values[field.name], Config)
        )
        return [values.pop(name) for name in names], (names, tuple(values.items()))

    @classmethod
    def _unflatten(cls, static: _Static, children: Iterable[object]) -> Self:
        return cls(**dict(zip(static[0], children, strict=True)), **dict(static[1]))


def _fields(kind: type) -> tuple[dataclasses.Field[object], ...]:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
