"""Settings of the `classify` study."""

import dataclasses

from sae_jax.settings import setting
from sae_jax.studies.network_settings import PretrainingSettings


@dataclasses.dataclass(frozen=True)
class ClassifySettings(PretrainingSettings):
    method: str = setting(
        "stacked",
        "No pre-training, greedy pre-training, or denoising while classifying.",
        choices=("mlp", "stacked", "ladder"),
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
