"""A trained model, with everything it needs to run on new examples."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from sae_jax.data import Dataset, as_examples
from sae_jax.data.examples import check_finite
from sae_jax.errors import UsageError
from sae_jax.ops.compiler import compile_program, in_x64
from sae_jax.storage.models import read_model
from sae_jax.studies import STUDIES

_BLOCK_ROWS = 1024


def describe_view(x: np.ndarray) -> dict[str, Any]:
    return {"shape": list(x.shape[1:]), "bytes": bool(x.dtype == np.uint8)}


@dataclasses.dataclass(frozen=True)
class Model:
    """Takes examples as they were in the training data, and does its own preprocessing."""

    study: str
    settings: Any
    weights: dict[str, Any] = dataclasses.field(repr=False)
    classes: list[Any]
    views: list[dict[str, Any]]
    """The shape of one example, and whether it is bytes, for each view."""
    reading: dict[str, Any]
    x64: bool

    @classmethod
    def trained(cls, study: str, settings: Any, results: dict[str, Any], data: Dataset) -> "Model":
        weights = STUDIES[study].recipe.assemble(settings, results)
        views = [describe_view(view) for view in data.train[: 1 if data.classes else 2]]
        x64 = in_x64()
        return cls(study, settings, weights, list(data.classes), views, data.reading, x64)

    @property
    def card(self) -> dict[str, Any]:
        """All but the weights, as JSON."""
        fields = {name: value for name, value in vars(self).items() if name != "weights"}
        return fields | {"settings": self.settings.to_json()}

    @property
    def predicts(self) -> bool:
        return hasattr(STUDIES[self.study].recipe, "predict")

    def features(self, x: npt.ArrayLike, view: int = 0) -> np.ndarray:
        """The learnt representation (n, features). A `correlate` model also takes `view=1`."""
        if view and self.study != "correlate":
            raise UsageError(f"A {self.study} model has features of one view only.")
        return self._call("features", self._checked(x, view), *([view] if view else []))

    def scores(self, x: npt.ArrayLike) -> np.ndarray:
        """A classifier's score (n, classes) for each of `classes`; the largest wins."""
        if not self.classes:
            raise UsageError(f"A {self.study} model has no classes to score.")
        return self._call("predict", self._checked(x, 0))

    def predict(self, x: npt.ArrayLike) -> np.ndarray:
        """The labels, or the second view in its own units (pixels in [0, 1])."""
        if not self.predicts:
            raise UsageError(f"A {self.study} model gives features, not predictions.")
        return self._decided(self._call("predict", self._checked(x, 0)))

    def outputs(self, x: npt.ArrayLike) -> dict[str, np.ndarray]:
        """The `features` and, where the model has them, the `predictions`."""
        features = self.features(x)
        if hasattr(STUDIES[self.study].recipe, "predict_from_features"):
            scores = self._call("predict_from_features", features)
            return {"features": features, "predictions": self._decided(scores)}
        return {"features": features} | ({"predictions": self.predict(x)} if self.predicts else {})

    def _decided(self, outputs: np.ndarray) -> np.ndarray:
        return self.labels(outputs.argmax(axis=1)) if self.classes else outputs

    def labels(self, numbers: np.ndarray) -> np.ndarray:
        return np.asarray(self.classes)[numbers]

    def _call(self, name: str, *arguments: Any) -> np.ndarray:
        with jax.enable_x64(self.x64):
            return getattr(STUDIES[self.study].recipe, name)(self, *arguments)

    def _checked(self, x: npt.ArrayLike, view: int) -> np.ndarray:
        examples, expected = as_examples(x), self.views[view]
        if list(examples.shape[1:]) != expected["shape"]:
            raise UsageError(
                f"This model takes an array of shape (n, {', '.join(map(str, expected['shape']))})"
                f", one example a row, but the input has shape {np.shape(x)}."
            )
        if expected["bytes"] and examples.dtype != np.uint8:
            # Floats could mean 0 to 1 or 0 to 255, and a wrong guess would predict nonsense.
            raise UsageError(
                "This model was trained on images of bytes, from 0 to 255, but the input is "
                f"{np.asarray(x).dtype}. Convert it to uint8 on that scale."
            )
        check_finite(examples, "The input")
        return examples


def load(path: str | os.PathLike[str]) -> Model:
    """The model in a folder such as `RUN/models/best`; a run's folder gives its selected model."""
    card, weights = read_model(Path(path))
    card["settings"] = STUDIES[card["study"]].settings(**card["settings"])
    return Model(**card, weights=weights)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Any:
    return compile_program(function, static_argnums=0)


def in_blocks(
    function: Callable[..., jax.Array],
    static: Any,
    weights: Any,
    x: np.ndarray,
    prepare: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """`function(static, weights, prepare(x))`, in blocks of one size.

    One program then serves any number of rows, and no row's result depends on its company.
    """
    weights, parts = jax.device_put(weights), []
    with jax.default_matmul_precision("highest"):
        for start in range(0, max(len(x), 1), _BLOCK_ROWS):
            block = prepare(x[start : start + _BLOCK_ROWS])
            padded = np.pad(block, ((0, _BLOCK_ROWS - len(block)), (0, 0)))
            parts.append(np.asarray(_compiled(function)(static, weights, padded))[: len(block)])
    return np.concatenate(parts)
