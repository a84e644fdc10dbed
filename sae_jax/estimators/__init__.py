"""scikit-learn estimators over the studies' own code. See docs/python.md."""

from sae_jax.estimators.cca import CCA
from sae_jax.estimators.mapper import Mapper
from sae_jax.estimators.patch_features import PatchFeatures
from sae_jax.estimators.pretrained_classifier import PretrainedClassifier
from sae_jax.estimators.sparse_autoencoder import SparseAutoencoder
from sae_jax.estimators.svm import SVM

__all__ = ["CCA", "SVM", "Mapper", "PatchFeatures", "PretrainedClassifier", "SparseAutoencoder"]
