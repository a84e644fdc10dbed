"""Base classes of the estimators."""

import dataclasses
import inspect
import warnings
from typing import ClassVar, Generic, TypeVar, cast, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state

from sae_jax.errors import UsageError
from sae_jax.optimize.process import Status
from sae_jax.settings import Settings
from sae_jax.settings.components import plug_in

S = TypeVar("S", bound=Settings)
E = TypeVar("E", bound="type[Estimator[Settings]]")
RandomState = int | np.random.RandomState | None
PerLayer = int | tuple[int, ...] | None

_OWN_PARAMETERS = {
    "random_state": "The seed of every random choice; None or a RandomState draws one.",
    "options": "The settings of a learner, objective or encoder of your own, by name.",
    "choose_epoch": "Where a network's epoch is chosen, hold out a fifth of the rows to do it.",
    "standardise": "Scale each column first, as every study does.",
    "image_shape": "(height, width) or (height, width, channels) of a flat row.",
}


class Estimator(BaseEstimator, Generic[S]):
    """Counts as fitted once it has `settings_`: its settings with every `auto` filled in."""

    _settings_class: ClassVar[type[Settings]]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "settings_")

    def _settings(self, **others: object) -> S:
        """The checked settings that its parameters stand for."""
        given = self.get_params(deep=False)
        values = {name: value for name, value in given.items() if name not in _OWN_PARAMETERS}
        plug_in([value for value in values.values() if isinstance(value, type)])
        values |= {"seed": _seed(given.get("random_state", 0)), **(given.get("options") or {})}
        return cast(S, self._settings_class.of(values | others))

    def _switch(self, name: str) -> bool:
        """A true-or-false parameter that is not a setting, so that nothing else checks it."""
        if not isinstance(value := getattr(self, name), bool | np.bool_):
            raise UsageError(f"{name}={value!r} is not possible: give True or False.")
        return bool(value)

    def _accept(self, settings: Settings, status: Status) -> None:
        """Raise if training diverged, warn if it stopped short, and keep the settings."""
        name = type(self).__name__
        if status == Status.DIVERGED:
            fix = "Lower learning_rate" if hasattr(self, "learning_rate") else "Scale the data"
            raise FloatingPointError(f"{name} diverged to NaN or infinity. {fix}, and fit again.")
        if status != Status.OK:
            message = f"{name} stopped before it converged. Scale the data, or regularise more."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        self.settings_ = cast(S, settings)


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[S]):
    """Its output has JAX's floating type, whatever the input's."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _seed(random_state: RandomState) -> int:
    """A whole number is the seed itself, so that it means what `--seed` does."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return check_random_state(random_state).randint(np.iinfo(np.int32).max)
    if not (isinstance(random_state, int | np.integer) and 0 <= random_state < 2**31):
        raise UsageError(
            f"random_state={random_state} is not possible: give a whole number from 0."
        )
    return random_state


@dataclass_transform(kw_only_default=True, eq_default=False)
def parameters(cls: E) -> E:
    """Make a class's fields its keyword parameters, and list them in its docstring."""
    dataclasses.dataclass(kw_only=True, repr=False, eq=False)(cls)
    lines = [inspect.cleandoc(cls.__doc__ or ""), "", "Parameters", "----------"]
    for name, parameter in inspect.signature(cls).parameters.items():
        spec = None if name in _OWN_PARAMETERS else cls._settings_class.spec(name)
        about = f"{spec.help} Takes {spec.allowed}." if spec else _OWN_PARAMETERS[name]
        lines.append(f"{name} : default={parameter.default!r}\n    {about}")
    cls.__doc__ = "\n".join(lines)
    return cls
