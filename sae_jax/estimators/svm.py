"""The classifier of the `features` study, on any matrix."""

from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length

from sae_jax.data import from_arrays
from sae_jax.engine.scheduler import compute
from sae_jax.engine.tasks import given
from sae_jax.estimators.base import FLOATS, Estimator, number_labels, parameters
from sae_jax.ops.scaling import Scaling, fit_scaling
from sae_jax.optimize.process import Status
from sae_jax.studies.features import classifier
from sae_jax.studies.features.resolve import check_classifier
from sae_jax.studies.features.settings import FeaturesSettings as Settings


@parameters(Settings, "classifier svm_c gamma landmarks folds standardise")
class SVM(ClassifierMixin, Estimator[Settings]):
    """A one-versus-all support vector machine with the squared hinge loss.

    `SVM(svm_c=C, standardise=False)` has the objective of scikit-learn's `LinearSVC(C=C)`.

    Keyword Args:
        classifier (str): The kernel: "linear" (the default), "poly" or "rbf".
        svm_c (float | None): The weight of the loss against the penalty. None cross-validates it.
        gamma (float | None): The kernel's gamma, times the total variance. None cross-validates it.
        landmarks (int | None): The number of rows that span the kernel, which is approximate if
            there are more. By default it is all rows up to 25,000, and otherwise 4,096.
        folds (int): The number of cross-validation folds. 1 holds out a fifth of the rows once,
            and 0 holds out nothing.
        standardise (bool): Whether to scale each column first.

    Attributes:
        classes_ (ndarray): The sorted labels.
        svm_c_ (float): The C in use.
        gamma_ (float | None): The gamma in use.
        validation_score_ (float): Their cross-validated accuracy, or NaN with `folds=0`.
    """

    _array_checks = {"dtype": FLOATS}

    def fit(self, X: npt.ArrayLike, y: npt.ArrayLike, groups: npt.ArrayLike | None = None) -> Self:
        """Choose any unset parameter by cross-validation, and train on all the rows.

        It gives a `ConvergenceWarning` if the solver runs out of iterations.

        Args:
            X: A matrix or a data frame.
            y: A label for each row.
            groups: A value for each row. Rows that share one stay in one fold.

        Returns:
            The fitted estimator.
        """
        x, (classes, numbers) = self._training_examples(X), number_labels(y)
        check_consistent_length(x, numbers)
        check_classifier(s := self._settings(), numbers)
        # This shuffles the rows. A kernel's landmarks are the first ones, and X may be sorted.
        data = from_arrays(x, numbers, paired=False, validation=False, groups=groups)
        train, unchanged = data.train, Scaling(np.zeros(()), np.ones(()))
        scaling = fit_scaling(train.x) if self._boolean("standardise") else unchanged
        rows = classifier.svm_input(scaling.rows(train.x), train.y, train.groups, unchanged)
        sizes = len(train), train.x.shape[1], len(classes)
        fit = compute(classifier.classifier_task(s, given("rows", rows), *sizes))
        self._accept(s, Status(int(fit.solution.status)))
        # The scaling stays on the host, where a large offset in float64 costs no precision.
        self._schema, self._head = data.schemas[0], fit.head._replace(scaling=scaling)
        self.classes_, self.svm_c_, self.gamma_ = classes, float(fit.solution.c), fit.gamma
        self.validation_score_ = float(fit.solution.score) if s.folds else np.nan
        return self

    def decision_function(self, X: npt.ArrayLike) -> np.ndarray:
        """Compute a score for each class.

        Args:
            X: Rows in the form of the training examples.

        Returns:
            An array of shape (n, classes). For two classes it is (n,), and positive for the second.
        """
        scores = self._scores(X)
        return (scores[:, 1] - scores[:, 0]) / 2 if len(self.classes_) == 2 else scores

    def predict(self, X: npt.ArrayLike) -> np.ndarray:
        """Predict the class with the highest score.

        Args:
            X: Rows in the form of the training examples.

        Returns:
            A label for each row.
        """
        numbers = self._scores(X).argmax(axis=1)
        return self.classes_[numbers]

    def _scores(self, X: npt.ArrayLike) -> np.ndarray:
        x = self._new_examples(X)
        return classifier.svm_scores(self.settings_.classifier, self._head, self._schema.convert(x))
