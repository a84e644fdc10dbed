"""Settings and presets of the `classify` study."""

import dataclasses

from sae_jax.settings import setting
from sae_jax.studies.network_settings import TRAINING_SETTINGS, PretrainingSettings
from sae_jax.studies.presets import Preset

LINEAR = ("linear", "sparse")


@dataclasses.dataclass(frozen=True)
class ClassifySettings(PretrainingSettings):
    steps = {
        "Task": "seed train_size labelled",
        "Model": "method fallback keep layers members bins encoder activation centre linear",
        "Pre-training": "pretrain_epochs pretrain_rate corruption tied rho beta penalise",
        "Training": f"{TRAINING_SETTINGS} loss smoothing",
        "Ladder": "noise denoising",
    }
    linear_method = "linear"

    method: str | None = setting(
        None,
        "Auto is stacked, or a ladder on a table with mostly unlabelled rows, or with fallback "
        "an mlp if all rows have labels, or sparse with keep.",
        choices=("linear", "sparse", "mlp", "stacked", "ladder"),
    )
    keep: int | None = setting(
        None, "Columns of each view in a sparse component; auto is chosen.", at_least=1
    )
    loss: str = setting(
        "cross_entropy", "Loss of the classifier.", choices=("cross_entropy", "squared")
    )
    smoothing: float | None = setting(
        None,
        "Share of each label that is spread over all classes; auto is 0 if layers is given.",
        traced=True,
        at_least=0,
        below=1,
    )
    members: int | None = setting(
        None,
        "How many mlps are averaged; auto is 4 on a small table if layers is auto.",
        at_least=1,
        at_most=64,
    )
    bins: int | None = setting(
        None,
        "Quantile bins that encode each column of a table; auto is 6 if layers is auto.",
        at_least=0,
        at_most=32,
    )
    penalise: str = setting(
        "both",
        "Where l1 and l2 act in a stacked network.",
        choices=("both", "autoencoder", "classifier"),
    )
    noise: float = setting(0.3, "Deviation of the ladder's noise.", traced=True, at_least=0)
    denoising: float | None = setting(
        None,
        "Weight of the ladder's reconstruction error; auto is 1000, or 100 on a table.",
        traced=True,
        at_least=0,
    )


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
_SLIDE_TRIALS: dict[str, dict[str, object]] = {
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
        {name: row for name, row in _SLIDE_TRIALS.items() if name != "ann100"},
    ),
    "mohammadi_few": Preset(
        "Mohammadi (2015), 1,000 labels",
        "8.4% error on MNIST for sdae3",
        "about 4 min",
        _SLIDES | {"labelled": 1000},
        {name: _SLIDE_TRIALS[name] for name in ("ann100", "ann", "dae", "dnn3", "sdae3")},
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
