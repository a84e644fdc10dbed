"""Presets of the `map` study."""

from sae_jax.studies.presets import Preset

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
