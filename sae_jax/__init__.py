"""Learn features without labels, and measure what they are worth."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

# Imported on first use, so that `sae-jax --help` does not wait for JAX.
_EXPORTS = {
    "UsageError": "errors",
    "setting": "settings",
    "kl_sparsity": "models.autoencoder",
    "total_correlation": "ops.correlation",
    "check_gradient": "optimize.gradient_check",
    "sparse_cost": "models.autoencoder",
    "sparse_cost_and_grad": "models.autoencoder",
    "init_autoencoder": "models.autoencoder",
    "Learner": "models.learner",
    "Export": "models.learner",
    "unitwise": "models.learner",
    "Objective": "models.objectives",
    "Model": "studies.model",
    "load": "studies.model",
    "Run": "studies.runs",
    "run": "studies.runs",
    "open_run": "studies.runs",
    "train": "studies.custom",
    "harvest": "harvesting.harvest",
}
__all__ = [*_EXPORTS]

if TYPE_CHECKING:
    from sae_jax.errors import UsageError as UsageError
    from sae_jax.harvesting.harvest import harvest as harvest
    from sae_jax.models.autoencoder import init_autoencoder as init_autoencoder
    from sae_jax.models.autoencoder import kl_sparsity as kl_sparsity
    from sae_jax.models.autoencoder import sparse_cost as sparse_cost
    from sae_jax.models.autoencoder import sparse_cost_and_grad as sparse_cost_and_grad
    from sae_jax.models.learner import Export as Export
    from sae_jax.models.learner import Learner as Learner
    from sae_jax.models.learner import unitwise as unitwise
    from sae_jax.models.objectives import Objective as Objective
    from sae_jax.ops.correlation import total_correlation as total_correlation
    from sae_jax.optimize.gradient_check import check_gradient as check_gradient
    from sae_jax.settings import setting as setting
    from sae_jax.studies.custom import train as train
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
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "estimators"]
