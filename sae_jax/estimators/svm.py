"""The classifier of the `features` study, on any matrix."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import validate_data

from sae_jax.data import from_arrays
from sae_jax.estimators.base import Estimator
from sae_jax.estimators.fitting import compute, given_data, in_python_terms
from sae_jax.estimators.inputs import FLOATS, new_examples, number_labels
from sae_jax.estimators.parameters import Parameter, settings_of, switch, with_parameters
from sae_jax.studies.features import classifier
from sae_jax.studies.features.resolve import check_classifier
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.scaling import to_rows

SVM_SETTINGS = ("classifier", "svm_c", "gamma", "landmarks", "folds")


@with_parameters(
    FeaturesSettings,
    SVM_SETTINGS,
    standardise=Parameter(True, "Give each column zero mean and unit variance first."),
)
class SVM(ClassifierMixin, Estimator):
    """A one-versus-all SVM with the squared hinge. Its linear form is `LinearSVC`'s.

    After `fit`, `svm_c_` and `gamma_` are the values in use, and `validation_score_` is their
    cross-validated accuracy (NaN with `folds=0`).
    """

    @in_python_terms()
    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike) -> Self:
        x, labels = validate_data(self, X, y, dtype=FLOATS)
        s, (classes, numbers) = settings_of(self), number_labels(labels)
        check_classifier(s, numbers)
        # A shuffled copy: a kernel's landmarks are the first rows, and X may be sorted by class.
        x, numbers = from_arrays(x, numbers, paired=False, validation=False).train
        unchanged = {"mean": np.zeros(x.shape[1]), "scale": np.ones(x.shape[1])}
        # The moments stay on the host, where a large offset in float64 costs no precision.
        moments = classifier.standardise(x) if switch(self, "standardise") else unchanged
        tasks = classifier.classifier_tasks(s, given_data(), len(x), x.shape[1], len(classes))
        results = compute(tasks, classifier.labelled_features(x, numbers, unchanged))
        fit = classifier.chosen_svm(s, results)
        self._accept(s, {"chosen": fit})
        self.classes_, self._head = classes, fit["head"]
        self._scaling = {"offset": moments["mean"], "scale": moments["scale"]}
        self.svm_c_, self.gamma_ = float(fit["c"]), fit.get("gamma")
        self.validation_score_ = float(fit["score"])
        return self

    def decision_function(self, X: npt.ArrayLike) -> np.ndarray:
        """Scores (n, classes); with two classes, (n,) and positive for the second."""
        scores = self._scores(X)
        return (scores[:, 1] - scores[:, 0]) / 2 if len(self.classes_) == 2 else scores

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        numbers = self._scores(X).argmax(axis=1)
        return self.classes_[numbers]

    def _scores(self, X: npt.ArrayLike) -> np.ndarray:
        rows = to_rows(new_examples(self, X, dtype=FLOATS), self._scaling)
        return classifier.svm_scores(self.settings_.classifier, self._head, rows)
