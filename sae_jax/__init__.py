"""Learn features without labels, and measure what they are worth."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `sae-jax --help` does not wait for JAX.
_EXPORTS = {
    "UsageError": "errors",
    "kl_sparsity": "ops.sparsity",
    "total_correlation": "ops.correlation",
    "check_gradient": "optimize.gradient_check",
    "sparse_cost": "models.autoencoder",
    "sparse_cost_and_grad": "models.autoencoder",
    "init_autoencoder": "models.autoencoder",
    "load": "studies.model",
    "train": "studies.custom",
}
__all__ = [*_EXPORTS]


def __getattr__(name: str) -> Any:
    if name == "estimators":
        return importlib.import_module(f"{__name__}.estimators")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "estimators"]
