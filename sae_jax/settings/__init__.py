"""Declare a setting once; flags, scans, checks and the reference page derive from it."""

from sae_jax.settings.base import Config, Scalar, Settings, known, traced
from sae_jax.settings.components import Chosen, Registry
from sae_jax.settings.spec import Spec, Value, setting, show

__all__ = [
    "Chosen",
    "Config",
    "Registry",
    "Scalar",
    "Settings",
    "Spec",
    "Value",
    "known",
    "setting",
    "show",
    "traced",
]
