"""The estimators' base classes, their parameters, and the checks of their arguments."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, cast

import numpy as np
import numpy.typing as npt
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from sae_jax.data import Dataset
from sae_jax.errors import UsageError
from sae_jax.optimize.process import Status
from sae_jax.settings import Settings, Value
from sae_jax.settings.components import plug_in
from sae_jax.studies import runner
from sae_jax.studies.network_settings import TRAINING_SETTINGS
from sae_jax.studies.study import Study, TrialResult

# The names of the parameters that several estimators have.
NETWORK = (
    "random_state fallback layers encoder activation centre "
    f"{TRAINING_SETTINGS} choose_epoch options"
)
PRETRAINING = f"{NETWORK} labelled linear pretrain_epochs pretrain_rate corruption tied rho beta"
LEARNING = (
    "random_state learner hidden rho beta weight_decay l1 corruption active solver iterations "
    "batch_size learning_rate options"
)
_OWN_PARAMETERS: dict[str, tuple[Value, str]] = {
    "random_state": (0, "The seed of every random choice; None or a RandomState draws one."),
    "options": (None, "The settings of a learner, objective or encoder of your own, by name."),
    "choose_epoch": (True, "Where a network's epoch is chosen, hold out a fifth of the rows."),
    "standardise": (True, "Scale each column first, as every study does."),
    "image_shape": (None, "(height, width) or (height, width, channels) of a flat row."),
}
"""The default and the description of each parameter that is not a study's setting."""
FLOATS = [np.float64, np.float32]
"""The types that a matrix may keep. scikit-learn converts any other to the first."""


class Estimator[S: Settings](BaseEstimator):
    """The base of the estimators. `settings_` is set by a successful `fit`."""

    _settings_class: ClassVar[type[Settings]]
    _array_checks: ClassVar[Mapping[str, object]] = {"allow_nd": True}
    """Keywords for scikit-learn's `check_array`."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "settings_")

    def _settings(self) -> S:
        """Check the parameters, and return them as the study's settings."""
        given = self.get_params(deep=False)
        values = {name: value for name, value in given.items() if name not in _OWN_PARAMETERS}
        plug_in([value for value in values.values() if isinstance(value, type)])
        values |= {"seed": _seed(given.get("random_state", 0)), **(given.get("options") or {})}
        return cast(S, self._settings_class.of(values))

    def _boolean(self, name: str) -> bool:
        """Check and return a boolean parameter that is not a setting."""
        if not isinstance(value := getattr(self, name), bool | np.bool_):
            raise UsageError(f"{name}={value!r} is not possible: give True or False.")
        return bool(value)

    def _training_examples(self, x: npt.ArrayLike, fewest: int = 1) -> npt.ArrayLike:
        """Record the columns of `x`, and check it. A data frame is left to the study's reader."""
        return validate_data(
            self, x, skip_check_array=is_frame(x), ensure_min_samples=fewest, **self._array_checks
        )

    def _new_examples(self, x: npt.ArrayLike) -> npt.ArrayLike:
        """Check that the estimator is fitted, and `x` against the training examples."""
        check_is_fitted(self)
        if is_frame(x) and hasattr(self, "feature_names_in_"):
            return x  # The model matches the columns by name, in any order.
        return validate_data(self, x, reset=False, **self._array_checks)

    def _fit_study[R: TrialResult](self, study: Study[S, R], settings: S, data: Dataset) -> R:
        """Train one trial, keep its model as `model_`, and return its result."""
        model, result = runner.fit(study, settings, data)
        self._accept(model.settings, result.status)
        self.model_ = model
        return result

    def _accept(self, settings: Settings, status: Status) -> None:
        """Raise if training diverged, warn if it stopped short, and keep the settings."""
        name = type(self).__name__
        if status == Status.DIVERGED:
            fix = "Lower learning_rate" if hasattr(self, "learning_rate") else "Scale the data"
            raise FloatingPointError(f"{name} diverged to NaN or infinity. {fix}, and fit again.")
        if status != Status.OK:
            message = f"{name} stopped before it converged. Scale the data, or regularise more."
            warnings.warn(
                message, ConvergenceWarning, skip_file_prefixes=(str(Path(__file__).parent),)
            )
        self.settings_ = cast(S, settings)


class Transformer[S: Settings](ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator[S]):
    """The base of the transformers, whose output is float32 unless JAX's 64-bit mode is on."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def _seed(random_state: int | np.random.RandomState | None) -> int:
    """Draw a seed if need be. A whole number is used as it is, so that it matches `--seed`."""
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
        lines = [inspect.cleandoc(cls.__doc__ or ""), "", "All parameters:"]
        for name in " ".join(names).split():
            if name in _OWN_PARAMETERS:
                default, about = _OWN_PARAMETERS[name]
            else:
                spec = settings.spec(name)
                default, about = spec.default, f"{spec.help} Takes {spec.allowed}."
            setattr(cls, name, default := defaults.get(name, default))
            cls.__annotations__[name] = Value
            lines.append(f"    {name} (default {default!r}): {about}")
        cls.__doc__ = "\n".join(lines)
        return dataclasses.dataclass(kw_only=True, repr=False, eq=False)(cls)  # type: ignore[return-value]

    return with_parameters


def is_frame(x: object) -> bool:
    return hasattr(x, "columns")


def _require(y: npt.ArrayLike | None) -> None:
    if y is None:
        raise UsageError("This estimator requires y to be passed, but the target y is None.")


def second_view(y: npt.ArrayLike) -> npt.ArrayLike:
    _require(y)
    if is_frame(y):
        return y
    return check_array(y, input_name="y", allow_nd=True, ensure_2d=False)


def number_labels(y: npt.ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes, and each example's class number. A label of -1 is a class too."""
    _require(y)
    labels = check_array(column_or_1d(y, warn=True), input_name="y", ensure_2d=False, dtype=None)
    check_classification_targets(labels)
    classes, numbers = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise UsageError(f"y has one class, {classes[0]}. Give examples of at least two.")
    return classes, numbers
