"""Base classes of the estimators."""

import warnings
from typing import Any

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from sae_jax.studies import runner


class Estimator(BaseEstimator):
    """Counts as fitted once it has `settings_`: its settings with every `auto` filled in."""

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "settings_")

    def _accept(self, settings: Any, results: dict[str, Any]) -> None:
        """Raise if training diverged, warn if it stopped short, and keep the settings."""
        status, name = runner.status_of(results), type(self).__name__
        if status == "diverged":
            fix = "Lower learning_rate" if hasattr(self, "learning_rate") else "Scale the data"
            raise FloatingPointError(f"{name} diverged to NaN or infinity. {fix}, and fit again.")
        if status != "ok":
            message = f"{name} stopped before it converged. Scale the data, or regularise more."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        self.settings_ = settings


class Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Its output has JAX's floating type, whatever the input's."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
