"""scikit-learn estimators that run the studies' own code.

Their parameters are keywords with the names of a study's settings, and None means `auto`. After
`fit`, `settings_` holds the values that were used. Bad parameters or data raise `UsageError`, which
is a `ValueError`, and a fit that diverges raises `FloatingPointError`.
"""

from sae_jax.estimators.cca import CCA
from sae_jax.estimators.mapper import Mapper
from sae_jax.estimators.patch_features import PatchFeatures
from sae_jax.estimators.pretrained_classifier import PretrainedClassifier
from sae_jax.estimators.sparse_autoencoder import SparseAutoencoder
from sae_jax.estimators.svm import SVM

__all__ = ["CCA", "SVM", "Mapper", "PatchFeatures", "PretrainedClassifier", "SparseAutoencoder"]
