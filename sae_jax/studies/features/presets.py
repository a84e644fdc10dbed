"""Presets of the `features` study."""

from sae_jax.studies.presets import Preset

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
    "patch_size": 5,
    "normalise": "keep_mean",
    "learner": "l1_ae",
    "l1": 1.3,
    "encoder": "soft_threshold",
    "threshold": 0.5,
    "pool": 3,
    "pool_by": "gaussian",
    "pool_overlap": 0.55,
    "pool_power": 0.5,
}
_LAYERS = _IMPROVED | {
    "l1": 0.9,
    "pool": (3, 2),
    "map_size": 10,
    "map_whiten": 0.3,
}
_PHOTOS = _LAYERS | {
    "hidden": (128, 512),
    "patches": (50_000, 15_000),
    "iterations": (400, 150),
    "map_directions": 128,
    "folds": 4,
}
_FAST = _LAYERS | {
    "hidden": (160, 768),
    "patches": (100_000, 40_000),
    "iterations": (600, 300),
    "map_size": 8,
    "map_channels": 48,
    "map_directions": 160,
    "flip": True,
    "svm_c": 4e-4,
}
_BEST = _LAYERS | {
    "hidden": (512, 8192),
    "patches": (400_000, 200_000),
    "iterations": (2000, 600),
    "map_directions": 384,
    "flip": True,
}
_LARGEST = _BEST | {
    "hidden": (1024, 16_384),
    "iterations": 2000,
    "pool": 3,
    "map_size": 14,
    "map_directions": 1024,
}

PRESETS = {
    "ramesh": Preset("Ramesh (2014), as described", "55.1% on CIFAR-10", "43 s", _RAMESH),
    "ramesh_appendix": Preset(
        "Ramesh (2014), as its printed code has it",
        "37.0% on CIFAR-10",
        "29 s",
        _RAMESH | {"patches": 10_000, "stride": 8, "extract_normalise": "clip_each"},
    ),
    "coates": Preset(
        "Coates, Ng and Lee (2011)",
        "73.4% and 77.3% on CIFAR-10",
        "14 min on one core",
        _COATES | {"svm_c": 0.002},
        {
            "sparse_ae": {"rho": 0.01, "beta": 1.0, "weight_decay": 0.001, "iterations": 6000},
            "kmeans": {"learner": "kmeans", "encoder": "triangle", "iterations": 50},
        },
    ),
    "improved": Preset(
        "One layer of autoencoder filters with a soft threshold",
        "81.5% on CIFAR-10",
        "5 min",
        _IMPROVED,
    ),
    "plain": Preset(
        "One layer of sparse_ae filters: the defaults for small images", "99% on digits", "10 s", {}
    ),
    "photos": Preset(
        "Two small layers; the default from 48 pixels up",
        "57.5% on 600 enlarged CIFAR-10 images",
        "23 s",
        _PHOTOS,
    ),
    "fast": Preset("Two layers of autoencoder filters, soon", "84.5% on CIFAR-10", "2 min", _FAST),
    "best": Preset("The same with 512 and 8,192 filters", "87.6% on CIFAR-10", "24 min", _BEST),
    "largest": Preset(
        "The same with 1,024 and 16,384", "not measured", "needs an accelerator", _LARGEST
    ),
}
