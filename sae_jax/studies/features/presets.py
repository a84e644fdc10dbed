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

_UNMEASURED = "not tuned or measured yet"

PRESETS = {
    "ramesh": Preset("Ramesh (2014), as described", "55.1% on CIFAR-10", "21 s", _RAMESH),
    "ramesh_appendix": Preset(
        "Ramesh (2014), as its printed code has it",
        "37.5% on CIFAR-10",
        "15 s",
        _RAMESH | {"patches": 10_000, "stride": 8, "extract_normalise": "clip_each"},
    ),
    "coates": Preset(
        "Coates, Ng and Lee (2011)",
        _UNMEASURED,
        "untimed",
        _COATES | {"svm_c": 0.002},
        {"sparse_ae": {}, "kmeans": {"learner": "kmeans", "encoder": "triangle", "iterations": 50}},
    ),
    "fast": Preset(
        "Autoencoder filters with a soft threshold, soon",
        _UNMEASURED,
        "untimed",
        _IMPROVED | {"hidden": 640, "patches": 200_000, "iterations": 1000, "svm_c": 3e-4},
    ),
    "improved": Preset(
        "The same with 1,600 filters", _UNMEASURED, "untimed", _IMPROVED | {"svm_c": 1.5e-4}
    ),
    "best": Preset(
        "The same with flips and an RBF SVM",
        _UNMEASURED,
        "untimed",
        _IMPROVED
        | {"hidden": 800, "flip": True, "classifier": "rbf", "gamma": 0.25, "landmarks": 12_000},
    ),
}

STUDY = Study(
    "features",
    "learn patch filters, convolve and pool, classify",
    FeaturesSettings,
    PRESETS,
    metric="accuracy",
    baseline="pixels",
)
