"""Settings that the studies of neural networks share."""

import dataclasses

from sae_jax.models.encoders import ENCODERS
from sae_jax.settings import Settings, setting

TRAINING = "epochs batch_size optimizer learning_rate schedule dropout input_dropout l1 l2"


@dataclasses.dataclass(frozen=True)
class NetworkSettings(Settings):
    layers: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; auto suits the data.", at_least=1
    )
    encoder: str = setting(
        "none", "A Linen module of your own, before the layers.", choices=("none",), among=ENCODERS
    )
    activation: str | None = setting(
        None,
        "Of the hidden units; auto is relu, or silu in the mlp of map on a table.",
        choices=("sigmoid", "relu", "tanh", "silu"),
    )
    epochs: int | None = setting(None, "Passes over the data; auto suits its size.", at_least=1)
    batch_size: int | None = setting(None, "Examples in one step; auto suits the data.", at_least=1)
    optimizer: str = setting("adam", "The optax optimiser.", choices=("sgd", "momentum", "adam"))
    learning_rate: float = setting(0.002, "The optimiser's peak rate.", traced=True, above=0)
    schedule: str = setting(
        "decay",
        "decay warms up, holds to half-way, then falls to 0.",
        choices=("constant", "decay"),
    )
    dropout: float | None = setting(
        None,
        "Share of hidden units dropped; auto is 0, but map on a large table also tries 0.3.",
        traced=True,
        at_least=0,
        below=1,
    )
    input_dropout: float = setting(
        0.0, "Share of inputs dropped in each step.", traced=True, at_least=0, below=1
    )
    l1: float = setting(0.0, "Weight of the sum of |W|.", traced=True, at_least=0)
    l2: float = setting(0.0, "Weight of the sum of W squared.", traced=True, at_least=0)


@dataclasses.dataclass(frozen=True)
class PretrainingSettings(NetworkSettings):
    labelled: int | None = setting(
        None, "Labels or pairs that training may see: the first N; auto is all.", at_least=1
    )
    linear: float | None = setting(
        None,
        "Share of the tuned linear model in a network's prediction; auto chooses on a table.",
        at_least=0,
        below=1,
    )
    pretrain_epochs: int | None = setting(
        None, "Passes for each autoencoder; auto suits the data's size.", at_least=1
    )
    pretrain_rate: float = setting(0.002, "Rate while pre-training.", traced=True, above=0)
    corruption: tuple[float, ...] = setting(
        (0.2,), "Share of an autoencoder's inputs set to 0.", traced=True, at_least=0, below=1
    )
    tied: bool = setting(True, "A decoder uses its encoder's weights.")
    rho: float = setting(0.05, "Target mean activation.", traced=True, above=0, below=1)
    beta: float = setting(
        0.0, "Weight of an autoencoder's KL penalty, on sigmoid units.", traced=True, at_least=0
    )
