"""Ways to learn a dictionary without labels. Each file here defines a `LEARNER`, named after it."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from sae_jax.models.learner import Learner
from sae_jax.settings import Chosen, Registry, Value


@functools.cache
def _built_in() -> dict[str, type[Learner]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").LEARNER for name in names}


LEARNERS = Registry[Learner]("learner", Learner, _built_in)


def learner_named(name: str, hidden: int, settings: Mapping[str, Value]) -> Chosen[Learner]:
    own = {key: settings.get(key, spec.default) for key, spec in LEARNERS.specs(name).items()}
    return LEARNERS.choose(name, own, hidden=hidden, **LEARNERS[name].derived(hidden, own))
