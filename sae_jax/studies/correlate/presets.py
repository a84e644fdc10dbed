"""Presets of the `correlate` study."""

from sae_jax.studies.correlate.settings import CorrelateSettings
from sae_jax.studies.study import Preset, Study

PRESETS = {
    "andrew": Preset(
        "Andrew et al. (2013)",
        "TODO",
        "TODO",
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
    "fast": Preset("Deep CCA, soon", "TODO", "TODO", {"layers": (512, 512), "epochs": 8}),
    "best": Preset("Deep CCA", "TODO", "TODO", {"layers": (1024, 1024), "epochs": 60}),
}

STUDY = Study(
    "correlate",
    "correlated codes of two views",
    CorrelateSettings,
    PRESETS,
    metric="correlation",
    baseline="linear CCA",
)
