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

    method: str = setting(
        "stacked",
        "Logistic regression, no pre-training, greedy pre-training, or a ladder network.",
        choices=("linear", "mlp", "stacked", "ladder"),
    )
    loss: str = setting("cross_entropy", "Of the classifier.", choices=("cross_entropy", "squared"))
    penalise: str = setting(
        "both",
        "Where l1 and l2 act in a stacked network.",
        choices=("both", "autoencoder", "classifier"),
    )
    noise: float = setting(0.3, "Deviation of the ladder's noise.", traced=True, at_least=0)
    denoising: float = setting(
        1000.0, "Weight of the ladder's reconstruction error.", traced=True, at_least=0
    )
