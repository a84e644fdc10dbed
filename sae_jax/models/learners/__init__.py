"""Ways to learn a dictionary without labels. Each file here defines a `LEARNER`, named after it."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from sae_jax.models.learner import Learner
from sae_jax.settings import ComponentConfig, Registry, Spec, Value


@functools.cache
def _built_in() -> dict[str, type[Learner]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").LEARNER for name in names}


LEARNERS = Registry[Learner]("learner", Learner, _built_in)


def own_settings(specs: Mapping[str, Spec], settings: Mapping[str, Value]) -> dict[str, Value]:
    """One that a stored model lacks, or that is still on auto, has the learner's own default."""
    own = {name: settings.get(name, spec.default) for name, spec in specs.items()}
    is_open = [name for name in own if own[name] is None and not specs[name].optional]
    return own | {name: specs[name].default for name in is_open}


def learner_named(
    name: str, hidden: int, settings: Mapping[str, Value], target_width: int | None = None
) -> ComponentConfig[Learner]:
    own = own_settings(LEARNERS.specs(name), settings)
    sizes = {"hidden": hidden, "target_width": target_width}
    return LEARNERS.choose(name, own, **sizes, **LEARNERS[name].derived(hidden, own))
