"""Settings of the `classify` study."""

import dataclasses

from sae_jax.settings import setting
from sae_jax.studies.network_settings import TRAINING, PretrainingSettings


@dataclasses.dataclass(frozen=True)
class ClassifySettings(PretrainingSettings):
    steps = {
        "Task": "seed train_size labelled",
        "Model": "method layers encoder activation linear",
        "Pre-training": "pretrain_epochs pretrain_rate corruption tied rho beta penalise",
        "Training": f"{TRAINING} loss",
        "Ladder": "noise denoising",
    }

    method: str | None = setting(
        None,
        "Auto is a ladder on a table with mostly unlabelled rows, and otherwise stacked.",
        choices=("linear", "mlp", "stacked", "ladder"),
    )
    loss: str = setting("cross_entropy", "Of the classifier.", choices=("cross_entropy", "squared"))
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
