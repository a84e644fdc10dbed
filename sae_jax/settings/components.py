"""Learners, objectives and encoders by name, whether they are built in or a user's own."""

import dataclasses
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import ClassVar

from sae_jax.errors import UsageError
from sae_jax.settings.base import Config, traced
from sae_jax.settings.provenance import code_digest
from sae_jax.settings.spec import SettingSpec, Value, declared_settings

Plugin = str | os.PathLike[str] | type
"""A Python file, or one class."""


class ComponentConfig[T](Config):
    """A component with the values of its settings, as part of a stage's config."""

    name: str
    code: str
    """The digest of a plug-in's code, so that an edit gives new tasks and new programs."""
    kind: type[T] = dataclasses.field(repr=False)
    fixed: tuple[tuple[str, Value], ...]
    varied: dict[str, Value] = traced()

    def build(self) -> T:
        return self.kind(**dict(self.fixed), **self.varied)


class Registry[T]:
    """The subclasses of `base` that a setting can name. Each is a dataclass of its settings."""

    every: ClassVar[list[Registry[object]]] = []

    def __init__(
        self, noun: str, base: type, built_in: Callable[[], Mapping[str, type[T]]] = dict
    ) -> None:
        self.noun, self.base, self._built_in = noun, base, built_in
        self.plugged: dict[str, tuple[type[T], str]] = {}
        self.every.append(self)  # type: ignore[arg-type]

    @property
    def names(self) -> tuple[str, ...]:
        return (*self._built_in(), *self.plugged)

    def __getitem__(self, name: str) -> type[T]:
        return self.plugged[name][0] if name in self.plugged else self._built_in()[name]

    def code(self, name: str) -> str:
        """A digest of a plug-in's code; empty for a built-in component."""
        return self.plugged[name][1] if name in self.plugged else ""

    def add(self, kind: type) -> str:
        """Register a class under its name in snake case, and return that name."""
        if known := [name for name, other in self._built_in().items() if other is kind]:
            return known[0]
        if self.base not in kind.__mro__:
            raise UsageError(
                f"{kind.__name__} cannot be the {self.noun}: make it a subclass of "
                f"{self.base.__name__}."
            )
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()
        if name in self._built_in():
            raise UsageError(f"There is a built-in {self.noun} named {name}. Rename your class.")
        if "__dataclass_fields__" not in vars(kind):
            dataclasses.dataclass(frozen=True)(kind)
        self.plugged[name] = kind, code_digest(kind)
        return name

    def specs(self, name: str) -> dict[str, SettingSpec]:
        """A component's own settings."""
        if name not in self.names:
            return {}
        inherited = declared_settings(self.base) if dataclasses.is_dataclass(self.base) else {}
        specs = declared_settings(self[name]).items()
        return {key: spec for key, spec in specs if key not in (*inherited, "name", "parent")}

    def choose(
        self, name: str, values: Mapping[str, Value], **supplied: Value
    ) -> ComponentConfig[T]:
        """The component with its settings from `values`, and the fields that a study supplies."""
        specs = self.specs(name)
        own = {key: spec.check(values.get(key, spec.default)) for key, spec in specs.items()}
        names = [key for key, spec in declared_settings(self[name]).items() if spec.traced]
        static = own | supplied
        varied = {key: static.pop(key) for key in names if key in static}
        code, fixed = self.code(name), tuple(static.items())
        return ComponentConfig(name=name, code=code, kind=self[name], fixed=fixed, varied=varied)


def plug_in(plugins: Plugin | Iterable[Plugin]) -> None:
    """Register these classes, and the public ones that these files define."""
    for registry in Registry.every:
        # Digests are renewed, since a notebook may have redefined a function that a plug-in calls.
        for kind, _ in list(registry.plugged.values()):
            registry.add(kind)
    for plugin in [plugins] if isinstance(plugins, str | os.PathLike | type) else plugins:
        kinds = [plugin] if isinstance(plugin, type) else _classes_in(Path(plugin).expanduser())
        found = [r.add(kind) for kind in kinds for r in Registry.every if r.base in kind.__mro__]
        if not found:
            raise UsageError(
                f"{plugin} gives no subclass of sae_jax.Learner, sae_jax.Objective or "
                "flax.linen.Module."
            )


def _classes_in(path: Path) -> list[type]:
    name = f"sae_jax_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise UsageError(f"The plug-in {path} is not a Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # It runs as a script does: it can import its neighbours, and no cached bytecode hides an edit.
    sys.path.insert(0, folder := str(path.parent.resolve()))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.path.remove(folder)
    return [
        value
        for key, value in vars(module).items()
        if isinstance(value, type) and value.__module__ == name and not key.startswith("_")
    ]
