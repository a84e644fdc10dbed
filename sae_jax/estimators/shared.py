"""Parameters that several estimators have, with the defaults of their settings."""

import dataclasses
from collections.abc import Mapping

from sae_jax.estimators.base import PerLayer, RandomState
from sae_jax.models.learner import Learner
from sae_jax.models.learners import denoising_ae, l1_ae, sparse_ae, topk_ae
from sae_jax.settings import Scalar, Value
from sae_jax.studies.features.settings import FeaturesSettings as Features
from sae_jax.studies.network_settings import PretrainingSettings as Defaults


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class NetworkParameters:
    random_state: RandomState = Defaults.seed
    layers: PerLayer = Defaults.layers
    encoder: str | type = Defaults.encoder
    activation: str | None = Defaults.activation
    epochs: int | None = Defaults.epochs
    batch_size: int | None = Defaults.batch_size
    optimizer: str = Defaults.optimizer
    learning_rate: float = Defaults.learning_rate
    schedule: str = Defaults.schedule
    dropout: float | None = Defaults.dropout
    input_dropout: float = Defaults.input_dropout
    l1: float = Defaults.l1
    l2: float = Defaults.l2
    choose_epoch: bool = True
    options: Mapping[str, Value] | None = None


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class PretrainingParameters(NetworkParameters):
    labelled: int | None = Defaults.labelled
    linear: float | None = Defaults.linear
    pretrain_epochs: int | None = Defaults.pretrain_epochs
    pretrain_rate: float = Defaults.pretrain_rate
    corruption: float | tuple[float, ...] = Defaults.corruption
    tied: bool = Defaults.tied
    rho: float = Defaults.rho
    beta: float = Defaults.beta


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class LearnerParameters:
    random_state: RandomState = Features.seed
    learner: str | type[Learner] = Features.learner
    hidden: int | tuple[int, ...] = Features.hidden
    rho: Scalar = sparse_ae.LEARNER.rho
    beta: Scalar = sparse_ae.LEARNER.beta
    weight_decay: Scalar = sparse_ae.LEARNER.weight_decay
    l1: float | None = l1_ae.LEARNER.l1
    corruption: Scalar = denoising_ae.LEARNER.corruption
    active: int = topk_ae.LEARNER.active
    solver: str | tuple[str, ...] | None = Features.solver
    iterations: PerLayer = Features.iterations
    batch_size: int = Features.batch_size
    learning_rate: float | tuple[float, ...] | None = Features.learning_rate
    options: Mapping[str, Value] | None = None
