"""Ways to learn a dictionary without labels. Each file here defines a `LEARNER`, named after it."""

import functools
import importlib
import pkgutil

from sae_jax.models.learner import Learner
from sae_jax.settings import Registry


@functools.cache
def _built_in() -> dict[str, type[Learner]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").LEARNER for name in names}


LEARNERS = Registry[Learner]("learner", Learner, _built_in)
