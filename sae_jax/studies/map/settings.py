"""Settings and presets of the `map` study."""

import dataclasses

from sae_jax.models.dcca import OBJECTIVES
from sae_jax.settings import setting
from sae_jax.studies.network_settings import TRAINING_SETTINGS, PretrainingSettings
from sae_jax.studies.presets import Preset

CLOSED_FORM = ("mean", "ridge", "kernel_ridge")
CORRELATED = ("ae_dcca", "correlated_ae")


@dataclasses.dataclass(frozen=True)
class MapSettings(PretrainingSettings):
    steps = {
        "Task": "seed train_size labelled labelled_halves",
        "Model": "method fallback layers encoder activation centre linear blend",
        "Ridge methods": "ridge gamma landmarks",
        "Pre-training": "pretrain_epochs pretrain_rate corruption tied rho beta",
        "Correlation stage": "objective correlation_weight correlation_ridge correlation_batch "
        "correlation_steps correlation_rate correlate_all_pairs",
        "Training": TRAINING_SETTINGS,
        "Loss and augmentation": "loss warp mixup",
    }
    linear_method = "ridge"

    method: str | None = setting(
        None,
        "How the second view is predicted; auto is mlp.",
        choices=(*CLOSED_FORM, "mlp", "ae", *CORRELATED),
    )
    labelled_halves: int | None = setting(
        None, "The default of labelled, but only for the halves of images.", at_least=1
    )
    loss: str | None = setting(
        "squared",
        "cross_entropy is for images; auto takes it if they are mostly black or white.",
        choices=("squared", "cross_entropy"),
    )
    warp: float | None = setting(
        0.0, "Strength of image distortions; auto falls with more pairs.", traced=True, at_least=0
    )
    mixup: float = setting(
        0.0, "Blend each pair with up to this share of another.", traced=True, at_least=0, at_most=1
    )
    blend: float | None = setting(
        0.0,
        "Share of kernel_ridge in a network's prediction; auto chooses.",
        traced=True,
        at_least=0,
        below=1,
    )
    ridge: float | None = setting(
        None, "Penalty of the ridge methods; auto chooses on validation.", traced=True, at_least=0
    )
    gamma: float | None = setting(
        None, "RBF gamma, times the total variance; auto chooses.", traced=True, above=0
    )
    landmarks: int = setting(2048, "Pairs that span the features of kernel_ridge.", at_least=1)
    objective: str = setting("sum", "What the correlation stage trains on.", among=OBJECTIVES)
    correlation_weight: float = setting(
        1.0, "Weight of correlation against reconstruction.", traced=True, at_least=0
    )
    correlation_ridge: float = setting(
        1e-3, "Added to the covariances of the codes.", traced=True, at_least=0
    )
    correlation_batch: int = setting(1000, "Pairs in one estimate of correlation.", at_least=2)
    correlation_steps: int = setting(500, "Adam steps of the correlation stage.", at_least=1)
    correlation_rate: float = setting(
        0.003, "Peak rate of the correlation stage.", traced=True, above=0
    )
    correlate_all_pairs: bool = setting(
        False, "Let the correlation stage see every pairing, beyond labelled."
    )


_SLIDES = {
    "labelled": 1000,
    "layers": 100,
    "activation": "sigmoid",
    "corruption": 0.1,
    "optimizer": "sgd",
    "schedule": "constant",
    "linear": 0.0,
    "batch_size": 20,
    "learning_rate": 0.1,
    "pretrain_rate": 0.1,
    "pretrain_epochs": 15,
    "epochs": 400,
}
_METHODS = ("mean", "ridge", "kernel_ridge", "mlp", "ae", "ae_dcca", "correlated_ae")

PRESETS = {
    "mohammadi": Preset(
        "Mohammadi (2015), 1,000 pairs",
        "MSE 0.0517 on MNIST halves for ae",
        "2 min",
        _SLIDES,
        {method: {"method": method} for method in _METHODS},
    ),
    "mohammadi_all_pairs": Preset(
        "The same, but correlation sees every pair",
        "MSE 0.0478 on MNIST halves",
        "1 min",
        _SLIDES | {"correlate_all_pairs": True},
        {f"{method}_all_pairs": {"method": method} for method in _METHODS[-2:]},
    ),
    "best": Preset(
        "A deep network on warped images",
        "MSE 0.0353 on MNIST halves",
        "1 min",
        {
            "labelled_halves": 1000,
            "layers": (768, 768, 768),
            "batch_size": 100,
            "learning_rate": 0.0015,
            "loss": None,
            "blend": None,
            "warp": None,
            "dropout": 0.1,
        },
    ),
    "best_table": Preset(
        "Autoencoders blended with kernel ridge, for any table",
        "MSE 0.0413 on MNIST halves",
        "1 min",
        {
            "labelled_halves": 1000,
            "method": "ae",
            "layers": 700,
            "corruption": 0.5,
            "pretrain_epochs": 6,
            "epochs": 25,
            "batch_size": 100,
            "learning_rate": 0.001,
            "dropout": 0.4,
            "input_dropout": 0.1,
            "blend": 0.5,
        },
    ),
}
