"""Learn features without labels, and measure what they are worth."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Each name is imported from its module on first use, so that `--help` does not wait for JAX.
_EXPORTS = {
    "UsageError": "sae_jax.errors",
    "setting": "sae_jax.settings",
    "kl_sparsity": "sae_jax.models.autoencoder",
    "total_correlation": "sae_jax.models.dcca",
    "check_gradient": "sae_jax.optimize.gradient_check",
    "sparse_cost": "sae_jax.models.autoencoder",
    "sparse_cost_and_grad": "sae_jax.models.autoencoder",
    "init_autoencoder": "sae_jax.models.autoencoder",
    "Learner": "sae_jax.models.learner",
    "Export": "sae_jax.models.learner",
    "unitwise": "sae_jax.models.learner",
    "Objective": "sae_jax.models.dcca",
    "Model": "sae_jax.studies.model",
    "load": "sae_jax.studies.model",
    "Run": "sae_jax.studies.runs",
    "run": "sae_jax.studies.runs",
    "open_run": "sae_jax.studies.runs",
    "train": "sae_jax.studies.custom_training",
    "harvest": "sae_jax.harvesting.harvest",
}
__all__ = [*_EXPORTS]

if TYPE_CHECKING:
    from sae_jax.errors import UsageError as UsageError
    from sae_jax.harvesting.harvest import harvest as harvest
    from sae_jax.models.autoencoder import init_autoencoder as init_autoencoder
    from sae_jax.models.autoencoder import kl_sparsity as kl_sparsity
    from sae_jax.models.autoencoder import sparse_cost as sparse_cost
    from sae_jax.models.autoencoder import sparse_cost_and_grad as sparse_cost_and_grad
    from sae_jax.models.dcca import Objective as Objective
    from sae_jax.models.dcca import total_correlation as total_correlation
    from sae_jax.models.learner import Export as Export
    from sae_jax.models.learner import Learner as Learner
    from sae_jax.models.learner import unitwise as unitwise
    from sae_jax.optimize.gradient_check import check_gradient as check_gradient
    from sae_jax.settings import setting as setting
    from sae_jax.studies.custom_training import train as train
    from sae_jax.studies.model import Model as Model
    from sae_jax.studies.model import load as load
    from sae_jax.studies.runs import Run as Run
    from sae_jax.studies.runs import open_run as open_run
    from sae_jax.studies.runs import run as run


def __getattr__(name: str) -> object:
    if name == "estimators":
        return importlib.import_module(f"{__name__}.estimators")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "estimators"]
