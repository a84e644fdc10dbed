"""Presets of the `classify` study."""

from sae_jax.studies.presets import Preset

_SLIDES = {
    "activation": "sigmoid",
    "optimizer": "sgd",
    "schedule": "constant",
    "linear": 0.0,
    "batch_size": 10,
    "epochs": 100,
    "learning_rate": 0.1,
    "pretrain_epochs": 15,
    "pretrain_rate": 0.05,
    "penalise": "autoencoder",
    "layers": 1000,
    "corruption": 0.0,
}
_ROWS: dict[str, dict[str, object]] = {
    "ann100": {"method": "mlp", "layers": 100},
    "ann": {"method": "mlp"},
    "ae": {},
    "ae_l1": {"l1": 0.001},
    "ae_l2": {"l2": 0.001},
    "dae": {"corruption": 0.1},
    "dae_half": {"corruption": 0.5},
    "dnn2": {"method": "mlp", "layers": (1000, 1000)},
    "sdae2": {"layers": (1000, 1000), "corruption": (0.1, 0.2)},
    "dnn3": {"method": "mlp", "layers": (1000, 1000, 1000)},
    "sdae3": {"layers": (1000, 1000, 1000), "corruption": (0.1, 0.2, 0.3)},
}

PRESETS = {
    "mohammadi": Preset(
        "Mohammadi (2015), all labels",
        "1.42% error on MNIST for sdae2",
        "about 1 hour",
        _SLIDES,
        {name: row for name, row in _ROWS.items() if name != "ann100"},
    ),
    "mohammadi_few": Preset(
        "Mohammadi (2015), 1,000 labels",
        "8.4% error on MNIST for sdae3",
        "about 4 min",
        _SLIDES | {"labelled": 1000},
        {name: _ROWS[name] for name in ("ann100", "ann", "dae", "dnn3", "sdae3")},
    ),
    "best": Preset(
        "A ladder network",
        "0.64% error on MNIST, 1.09% with 1,000 labels",
        "about 20 min",
        {
            "method": "ladder",
            "layers": (1000, 500, 250, 250, 250),
            "batch_size": 200,
            "learning_rate": 0.006,
            "denoising": 5000,
            "epochs": 80,
        },
    ),
}
