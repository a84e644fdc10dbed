"""Presets of the `features` study."""

from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.study import Preset, Study

_RAMESH = {
    "train_size": 20_000,
    "grayscale": True,
    "patch_size": 8,
    "stride": 1,
    "patches": 20_000,
    "patch_images": 5_000,
    "normalise": "clip",
    "whiten": "none",
    "hidden": 200,
    "rho": 0.01,
    "weight_decay": 1e-5,
    "beta": 3.0,
    "solver": "lbfgs",
}
_COATES = {"patch_size": 6, "stride": 1, "patches": 400_000, "hidden": 1600, "folds": 1}
_IMPROVED = _COATES | {
    "learner": "l1_ae",
    "encoder": "soft_threshold",
    "pool": 3,
    "pool_overlap": 0.5,
    "pool_power": 0.5,
}

PRESETS = {
    "ramesh": Preset("Ramesh (2014), as described", "TODO", "TODO", _RAMESH),
    "ramesh_appendix": Preset(
        "Ramesh (2014), as its printed code has it",
        "TODO",
        "TODO",
        _RAMESH | {"patches": 10_000, "stride": 8, "extract_normalise": "clip_each"},
    ),
    "coates": Preset(
        "Coates, Ng and Lee (2011)",
        "TODO",
        "TODO",
        _COATES | {"svm_c": 0.002},
        {"sparse_ae": {}, "kmeans": {"learner": "kmeans", "encoder": "triangle", "iterations": 50}},
    ),
    "fast": Preset("Strong features, soon", "TODO", "TODO", _IMPROVED),
    "improved": Preset("1,600 autoencoder filters and a linear SVM", "TODO", "TODO", _IMPROVED),
    "best": Preset("Autoencoder filters, flips and an RBF SVM", "TODO", "TODO", _IMPROVED),
}

STUDY = Study(
    "features",
    "learn patch filters, convolve and pool, classify",
    FeaturesSettings,
    PRESETS,
    metric="accuracy",
    baseline="pixels",
)
