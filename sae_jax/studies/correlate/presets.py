"""Presets of the `correlate` study."""

from sae_jax.studies.correlate.settings import CorrelateSettings
from sae_jax.studies.study import Preset, Study

_DEEP = {"batch_size": 500, "learning_rate": 0.006}

PRESETS = {
    "andrew": Preset(
        "Andrew et al. (2013)",
        "28.5, 43.8 and 45.1 on MNIST halves",
        "3 min",
        {"components": 50},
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
        _DEEP | {"layers": (448, 448), "epochs": 8},
    ),
    "best": Preset(
        "Deep CCA on warped images",
        "47.6 on MNIST halves",
        "3 min",
        _DEEP | {"layers": (640, 640), "epochs": 30, "warp": None},
    ),
}

STUDY = Study(
    "correlate",
    "correlated codes of two views",
    CorrelateSettings,
    PRESETS,
    metric="correlation",
    baseline="linear CCA",
)
