"""The classifier of the `features` study, on any matrix."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length

from sae_jax.data import from_arrays
from sae_jax.engine.scheduler import compute
from sae_jax.engine.tasks import given
from sae_jax.estimators.base import (
    FLOATS,
    Estimator,
    first_examples,
    new_examples,
    number_labels,
    parameters,
)
from sae_jax.ops.scaling import Scaling, fit_scaling
from sae_jax.optimize.process import Status
from sae_jax.studies.features import classifier
from sae_jax.studies.features.resolve import check_classifier
from sae_jax.studies.features.settings import FeaturesSettings as Settings


@parameters(Settings, "classifier svm_c gamma landmarks folds standardise")
class SVM(ClassifierMixin, Estimator[Settings]):
    """A one-versus-all SVM with the squared hinge. Its linear form is `LinearSVC`'s.

    After `fit`, `svm_c_` and `gamma_` are the values in use, and `validation_score_` is their
    cross-validated accuracy (NaN with `folds=0`).
    """

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike, groups: npt.ArrayLike | None = None) -> Self:
        """Rows that share a value of `groups` stay in one fold."""
        x, (classes, numbers) = first_examples(self, X, dtype=FLOATS), number_labels(y)
        check_consistent_length(x, numbers)
        check_classifier(s := self._settings(), numbers)
        # A shuffled copy: a kernel's landmarks are the first rows, and X may be sorted by class.
        data = from_arrays(x, numbers, paired=False, validation=False, groups=groups)
        train, unchanged = data.train, Scaling(np.zeros(()), np.ones(()))
        scaling = fit_scaling(train.x) if self._switch("standardise") else unchanged
        rows = given(
            "rows", classifier.labelled(scaling.rows(train.x), train.y, train.groups, unchanged)
        )
        fit = compute(
            classifier.classifier_task(s, rows, len(train), train.x.shape[1], len(classes))
        )
        self._accept(s, Status(int(fit.solution.status)))
        # The scaling stays on the host, where a large offset in float64 costs no precision.
        self._schema, self._head = data.schemas[0], fit.head._replace(scaling=scaling)
        self.classes_, self.svm_c_, self.gamma_ = classes, float(fit.solution.c), fit.gamma
        self.validation_score_ = float(fit.solution.score) if s.folds else np.nan
        return self

    def decision_function(self, X: npt.ArrayLike) -> np.ndarray:
        """Scores (n, classes); with two classes, (n,) and positive for the second."""
        scores = self._scores(X)
        return (scores[:, 1] - scores[:, 0]) / 2 if len(self.classes_) == 2 else scores

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        numbers = self._scores(X).argmax(axis=1)
        return self.classes_[numbers]

    def _scores(self, X: npt.ArrayLike) -> np.ndarray:
        x = new_examples(self, X, dtype=FLOATS)
        return classifier.svm_scores(self.settings_.classifier, self._head, self._schema.convert(x))
