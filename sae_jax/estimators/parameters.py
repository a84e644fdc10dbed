"""A study's settings as an estimator's parameters, so that each is declared only once."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from sklearn.utils import check_random_state

from sae_jax.errors import UsageError
from sae_jax.settings import Settings, specs

Estimator = TypeVar("Estimator")


class Parameter(NamedTuple):
    default: Any
    help: str


def all_but(settings: type, *left_out: str) -> list[str]:
    """The names of the other settings. `train_size` goes too: the caller passes the rows."""
    return [name for name in specs(settings) if name not in (*left_out, "train_size")]


def with_parameters(
    settings: type[Settings], names: Iterable[str], **own: Parameter
) -> Callable[[type[Estimator]], type[Estimator]]:
    """Give a class its `__init__` and a list of its parameters: these settings, and its `own`."""
    chosen = {("random_state" if name == "seed" else name): settings.spec(name) for name in names}
    parameters = {
        name: Parameter(spec.default, f"{spec.help} Takes {spec.allowed}.")
        for name, spec in chosen.items()
    } | own
    signature = inspect.Signature(
        [
            inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY),
            *(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=parameter.default)
                for name, parameter in parameters.items()
            ),
        ]
    )
    listing = "\n".join(
        f"{name} : default={parameter.default!r}\n    {parameter.help}"
        for name, parameter in parameters.items()
    )

    def decorate(cls: Any) -> Any:
        def __init__(self: Any, *positional: Any, **given: Any) -> None:
            bound = signature.bind(self, *positional, **given)
            bound.apply_defaults()
            vars(self).update(bound.kwargs)

        # scikit-learn finds an estimator's parameters in this signature.
        __init__.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = __init__
        cls.__doc__ = f"{inspect.getdoc(cls)}\n\nParameters\n----------\n{listing}\n"
        cls._settings_class, cls._setting_parameters = settings, tuple(chosen)
        return cls

    return decorate


def settings_of(estimator: Any, **others: Any) -> Any:
    """The checked settings that an estimator's parameters stand for."""
    values = {name: getattr(estimator, name) for name in estimator._setting_parameters}
    if "random_state" in values:
        values["seed"] = _seed(values.pop("random_state"))
    return estimator._settings_class(**values, **others)


def switch(estimator: Any, name: str) -> bool:
    """A true-or-false parameter that is not a setting, so that nothing else checks it."""
    value = getattr(estimator, name)
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name}={value!r} is not possible: give True or False.")
    return bool(value)


def _seed(random_state: Any) -> Any:
    """A whole number is the seed itself, so that it means what `--seed` does."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return check_random_state(random_state).randint(np.iinfo(np.int32).max)
    return random_state


CHOOSE_EPOCH = Parameter(
    True, "Where a network's epoch is chosen, hold out a fifth of the rows to choose it by."
)
