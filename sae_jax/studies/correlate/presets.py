"""Presets of the `correlate` study."""

from sae_jax.studies.presets import Preset

PRESETS = {
    "andrew": Preset(
        "Andrew et al. (2013)",
        "28.5, 43.8 and 45.1 on MNIST halves",
        "3 min",
        {"components": 50, "ridge": 1e-4},
        {
            "cca": {"method": "cca"},
            "kcca": {"method": "kcca", "ridge": 1e-6},
            "dcca": {
                "layers": 2038,
                "layers2": 1608,
                "solver": "lbfgs",
                "objective": "sum",
                "epochs": 60,
            },
        },
    ),
    "fast": Preset(
        "Deep CCA, soon",
        "47.1 on MNIST halves",
        "20 s",
        {"layers": (448, 448), "epochs": 8, "batch_size": 500, "learning_rate": 0.006},
    ),
    "best": Preset(
        "Deep CCA on warped images",
        "47.9 on MNIST halves",
        "10 min",
        {
            "layers": (512,) * 5,
            "activation": "silu",
            "epochs": 70,
            "batch_size": 1000,
            "learning_rate": 0.003,
            "input_dropout": 0.01,
            "warp": None,
        },
    ),
}
