"""What the estimators share: base classes, and scikit-learn's checks of their arguments."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import ClassVar, cast

import numpy as np
import numpy.typing as npt
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from sae_jax.errors import UsageError
from sae_jax.optimize.process import Status
from sae_jax.settings import Settings, Value
from sae_jax.settings.components import plug_in
from sae_jax.studies.network_settings import TRAINING

RandomState = int | np.random.RandomState | None

NETWORK = f"random_state fallback layers encoder activation centre {TRAINING} choose_epoch options"
PRETRAINING = f"{NETWORK} labelled linear pretrain_epochs pretrain_rate corruption tied rho beta"
LEARNING = (
    "random_state learner hidden rho beta weight_decay l1 corruption active solver iterations "
    "batch_size learning_rate options"
)
_OWN_PARAMETERS = {
    "random_state": (0, "The seed of every random choice; None or a RandomState draws one."),
    "options": (None, "The settings of a learner, objective or encoder of your own, by name."),
    "choose_epoch": (True, "Where a network's epoch is chosen, hold out a fifth of the rows."),
    "standardise": (True, "Scale each column first, as every study does."),
    "image_shape": (None, "(height, width) or (height, width, channels) of a flat row."),
}
"""Those that are no setting, each with its default."""
FLOATS = [np.float64, np.float32]
"""A matrix of any other type becomes the first."""


class Estimator[S: Settings](BaseEstimator):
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


class Transformer[S: Settings](ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[S]):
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


def parameters[E: type[Estimator[Settings]]](
    settings: type[Settings], *names: str, **defaults: Value
) -> Callable[[E], E]:
    """Make the named settings an estimator's keyword parameters, and list them in its docstring."""

    def with_parameters(cls: E) -> E:
        cls._settings_class = settings
        lines = [inspect.cleandoc(cls.__doc__ or ""), "", "Parameters", "----------"]
        for name in " ".join(names).split():
            spec = None if name in _OWN_PARAMETERS else settings.spec(name)
            described = spec and (spec.default, f"{spec.help} Takes {spec.allowed}.")
            default, about = described or _OWN_PARAMETERS[name]
            setattr(cls, name, default := defaults.get(name, default))
            cls.__annotations__[name] = Value
            lines.append(f"{name} : default={default!r}\n    {about}")
        cls.__doc__ = "\n".join(lines)
        return dataclasses.dataclass(kw_only=True, repr=False, eq=False)(cls)  # type: ignore[return-value]

    return with_parameters


def is_frame(x: object) -> bool:
    return hasattr(x, "columns")


def first_examples(estimator: BaseEstimator, x: npt.ArrayLike, **checks: object) -> npt.ArrayLike:
    return validate_data(estimator, x, skip_check_array=is_frame(x), **checks)


def new_examples(estimator: BaseEstimator, x: npt.ArrayLike, **checks: object) -> npt.ArrayLike:
    """Examples for a fitted estimator, checked against those that it was fitted on."""
    check_is_fitted(estimator)
    if is_frame(x) and hasattr(estimator, "feature_names_in_"):
        return x
    return validate_data(estimator, x, reset=False, **checks)


def _require(y: npt.ArrayLike | None) -> None:
    if y is None:
        raise UsageError("This estimator requires y to be passed, but the target y is None.")


def second_view(y: npt.ArrayLike) -> npt.ArrayLike:
    _require(y)
    if is_frame(y):
        return y
    return check_array(y, input_name="y", allow_nd=True, ensure_2d=False)


def number_labels(y: npt.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each example's class number. Every label is a class, -1 too."""
    _require(y)
    labels = check_array(column_or_1d(y, warn=True), input_name="y", ensure_2d=False, dtype=None)
    check_classification_targets(labels)
    classes, numbers = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise UsageError(f"y has one class, {classes[0]}. Give examples of at least two.")
    return classes, numbers
