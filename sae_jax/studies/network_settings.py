"""Settings that the studies of neural networks share."""

import dataclasses
from typing import ClassVar, Self

from sae_jax.models.encoders import ENCODERS
from sae_jax.settings import Settings, setting

TRAINING_SETTINGS = (
    "epochs batch_size optimizer learning_rate schedule weight_decay dropout input_dropout l1 l2"
)


@dataclasses.dataclass(frozen=True)
class NetworkSettings(Settings):
    linear_method: ClassVar[str]
    """The method that a network has to beat."""

    method: str | None = None
    fallback: bool | None = setting(
        None,
        "Keep the linear method unless the network beats it on validation rows; auto is true if "
        "no setting of the model is given.",
    )
    layers: tuple[int, ...] | None = setting(
        None, "Widths of the hidden layers; auto suits the data.", at_least=1
    )
    encoder: str = setting(
        "none", "A Linen module of your own, before the layers.", choices=("none",), among=ENCODERS
    )
    activation: str | None = setting(
        None,
        "Activation of the hidden units; auto is relu or silu.",
        choices=("sigmoid", "relu", "tanh", "silu"),
    )
    centre: bool | None = setting(
        None, "Train on images less their mean; auto is true if layers is auto."
    )
    epochs: int | None = setting(None, "Passes over the data; auto suits its size.", at_least=1)
    batch_size: int | None = setting(None, "Examples in one step; auto suits the data.", at_least=1)
    optimizer: str = setting("adam", "The optax optimiser.", choices=("sgd", "momentum", "adam"))
    learning_rate: float | None = setting(
        None, "The peak rate; auto is 0.002, or more if layers is auto.", traced=True, above=0
    )
    weight_decay: float | None = setting(
        None,
        "Each step shrinks the weights by this times the rate; auto is 0 if layers is given.",
        traced=True,
        at_least=0,
    )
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

    @classmethod
    def task_names(cls) -> list[str]:
        """Name the settings that define the problem, as opposed to the model."""
        return cls.steps["Task"].split()

    def as_linear(self) -> Self:
        """Return the settings of the linear method on the same task."""
        task = {name: getattr(self, name) for name in self.task_names() if name != "seed"}
        return self.of(task | {"method": self.linear_method, "fallback": False})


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
