import inspect
import re

import numpy as np
import pytest

from sae_jax import estimators
from sae_jax.estimators import CCA, SVM, Mapper, PretrainedClassifier, SparseAutoencoder


@pytest.mark.parametrize("name", estimators.__all__)
def test_the_defaults_are_the_studys_and_each_is_documented(name):
    kind = getattr(estimators, name)
    settings = kind()._settings()
    if kind is SparseAutoencoder:  # It runs `learn`, with the defaults that it was released with.
        shared = kind().get_params().items() & estimators.PatchFeatures().get_params().items()
        assert {"learner", "hidden", "l1", "active", "batch_size"} <= dict(shared).keys()
    else:
        assert all(value == settings.spec(key).default for key, value in settings.values.items())
    assert set(inspect.signature(kind).parameters) == set(kind().get_params())
    assert all(f"\n    {name} (default " in kind.__doc__ for name in kind().get_params())
    main = kind.__doc__.partition("Keyword Args:")[2].partition("Attributes:")[0]
    assert set() < set(re.findall(r"(?m)^    (\w+) \(", main)) <= set(kind().get_params())


def test_random_state_is_the_seed_or_draws_one():
    assert CCA(random_state=7)._settings().seed == 7
    state = np.random.RandomState(0)
    seeds = {CCA(random_state=given)._settings().seed for given in (state, state, None)}
    assert len(seeds) == 3


def test_unknown_and_positional_arguments_are_refused():
    with pytest.raises(TypeError, match="'C'"):
        SVM(C=1.0)
    with pytest.raises(TypeError, match="positional"):
        SparseAutoencoder(8)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (SparseAutoencoder(rho=2), "^rho=2 is not possible"),
        (SparseAutoencoder(random_state=-1), "^random_state=-1 is not possible"),
        (SparseAutoencoder(learner="random"), "has no decoder"),
        (SVM(folds=0), "^folds=0 leaves nothing to choose by. Give svm_c"),
        (SVM(standardise="no"), "True or False"),
        (PretrainedClassifier(labelled=1000), "^labelled=1000 is more than"),
        (CCA(components=9), "^components=9 is more than"),
        (Mapper(method="forest"), "one of mean, ridge"),
    ],
)
def test_a_bad_value_is_named_as_a_parameter(estimator, message, digits):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*digits)
