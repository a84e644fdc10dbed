"""Ways to learn a dictionary without labels. Each file here defines a `LEARNER`, named after it."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from sae_jax.models.learner import Learner
from sae_jax.settings import ComponentConfig, Registry, SettingSpec, Value


@functools.cache
def _built_in() -> dict[str, type[Learner]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").LEARNER for name in names}


LEARNERS = Registry[Learner]("learner", Learner, _built_in)


def own_settings(
    specs: Mapping[str, SettingSpec], settings: Mapping[str, Value]
) -> dict[str, Value]:
    """Pick out a learner's settings. Any that is missing or on auto gets the learner's default."""
    own = {name: settings.get(name, spec.default) for name, spec in specs.items()}
    on_auto = [name for name in own if own[name] is None and not specs[name].optional]
    return own | {name: specs[name].default for name in on_auto}


def learner_named(
    name: str, hidden: int, settings: Mapping[str, Value], target_width: int | None = None
) -> ComponentConfig[Learner]:
    """Return the config from which the learner of this name is built."""
    own = own_settings(LEARNERS.specs(name), settings)
    sizes = {"hidden": hidden, "target_width": target_width}
    return LEARNERS.choose(name, own, **sizes, **LEARNERS[name].derived(hidden, own))
