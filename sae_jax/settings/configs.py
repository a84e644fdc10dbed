"""The small frozen configs that stages take."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax

Scalar = float | jax.Array
"""A traced setting: a number while planning, and a JAX scalar inside a compiled program."""

_Static = tuple[tuple[str, ...], tuple[tuple[str, object], ...]]


def traced(*, init: bool = True) -> Any:
    """A field of a `Config` that trials may differ in and still share a compilation."""
    return dataclasses.field(init=init, metadata={"traced": True})


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(traced, dataclasses.field)
)
class Config:
    """Each subclass is a frozen dataclass and a pytree.

    Its leaves are its `traced` fields, and those of the configs inside it. All else is static.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    @classmethod
    def of(cls, settings: object, **own: object) -> Self:
        """Fields take the setting of the same name, unless `own` gives them."""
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


def _fields(kind: type) -> tuple["dataclasses.Field[object]", ...]:
    return dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
