"""Settings and presets of the `correlate` study."""

import dataclasses

from sae_jax.models.dcca import OBJECTIVES
from sae_jax.settings import setting
from sae_jax.studies.network_settings import TRAINING_SETTINGS, NetworkSettings
from sae_jax.studies.presets import Preset

LINEAR = ("cca", "pls", "sparse")
CLOSED_FORM = (*LINEAR, "kcca")


@dataclasses.dataclass(frozen=True)
class CorrelateSettings(NetworkSettings):
    steps = {
        "Task": "seed train_size components",
        "Model": "method fallback ridge keep layers layers2 outputs encoder activation centre",
        "Objective": "objective leverage correlation_weight",
        "Training": f"{TRAINING_SETTINGS} solver warp",
        "Kernel": "gamma landmarks",
    }
    linear_method = "cca"

    method: str | None = setting(
        None,
        "How the views are encoded; auto is dcca, or sparse with keep.",
        choices=("cca", "pls", "sparse", "kcca", "dcca", "correlated_ae"),
    )
    components: int | None = setting(None, "Width of the codes; auto is up to 50.", at_least=1)
    ridge: float | None = setting(
        None,
        "Added to each scaled covariance; auto is chosen for cca, else 1e-4.",
        traced=True,
        at_least=0,
    )
    keep: int | None = setting(
        None, "Columns of each view in a sparse component; auto is chosen.", at_least=1
    )
    layers2: tuple[int, ...] | None = setting(
        None, "Hidden layers of the later views; auto is the same as layers.", at_least=1
    )
    objective: str = setting(
        "squares", "Train on the sum of correlations, or of squares.", among=OBJECTIVES
    )
    leverage: float = setting(
        1.0,
        "Weight of the penalty on outliers in a minibatch; 0 is plain DCCA.",
        traced=True,
        at_least=0,
    )
    outputs: int | None = setting(
        None, "Width of a network's output, of which the top components count.", at_least=1
    )
    solver: str = setting(
        "minibatch", "With lbfgs, an epoch is one iteration.", choices=("minibatch", "lbfgs")
    )
    correlation_weight: float = setting(
        1.0, "Weight of correlation against reconstruction.", traced=True, at_least=0
    )
    warp: float | None = setting(
        0.0, "Strength of image distortions; auto is 0.45, 0 on a table.", traced=True, at_least=0
    )
    gamma: float = setting(
        0.5, "RBF gamma of kcca, times the total variance.", traced=True, above=0
    )
    landmarks: int = setting(2048, "Examples that span the features of kcca.", at_least=1)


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
        "Deep CCA, trained quickly",
        "47.1 on MNIST halves",
        "10 s",
        {"method": "dcca"},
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
