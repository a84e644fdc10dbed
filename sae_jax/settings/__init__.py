"""Declare a setting once; flags, scans, checks and the reference page derive from it."""

from sae_jax.settings.base import Config, Scalar, Settings, not_none, traced
from sae_jax.settings.components import ComponentConfig, Registry
from sae_jax.settings.spec import SettingSpec, Value, setting, show

__all__ = [
    "ComponentConfig",
    "Config",
    "Registry",
    "Scalar",
    "SettingSpec",
    "Settings",
    "Value",
    "not_none",
    "setting",
    "show",
    "traced",
]
