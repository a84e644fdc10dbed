"""Ways to learn patch filters. Each file here defines a `LEARNER`, named after the file."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__))


class Learner(NamedTuple):
    """Pure functions whose first argument, `s`, has `hidden` and the `settings` as attributes.

    Parameters are a dict whose `encoder` holds the filters: a `kernel` (inputs, hidden) and a
    `bias`. A learner with neither `loss` nor `refit` keeps its initial filters.
    """

    init: Callable[..., Any]
    """(s, key, patches) to parameters."""
    activate: Callable[..., Any]
    """(s, pre-activations) to codes: the learner's own encoder."""
    settings: tuple[str, ...] = ()
    loss: Callable[..., Any] | None = None
    """(s, params, key, patches) to a cost, for L-BFGS or Adam."""
    refit: Callable[..., Any] | None = None
    """(s, params, patches) to better parameters and the cost before: one of Lloyd's passes."""
    decode: Callable[..., Any] | None = None
    """(s, params, codes) to patches; by default, the filters themselves, at their best gain."""
    constrain: Callable[..., Any] = lambda params: params
    """From the parameters that the optimiser moves to the ones in effect."""
    competitive: bool = False
    """Whether a unit's code depends on the other units."""
    rate: float = 0.003
    """Adam's default learning rate."""


def get(name: str) -> Learner:
    return importlib.import_module(f"{__name__}.{name}").LEARNER
