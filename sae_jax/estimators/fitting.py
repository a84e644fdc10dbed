"""Run the engine's tasks from an estimator's `fit`."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from sae_jax.engine.scheduler import Plan, Scheduler
from sae_jax.engine.tasks import Task
from sae_jax.errors import UsageError
from sae_jax.settings import Picked
from sae_jax.studies import custom


@contextlib.contextmanager
def in_python_terms() -> Iterator[None]:
    """Let a `UsageError` name parameters where it would name flags."""
    try:
        yield
    except UsageError as error:
        error.args = (re.sub(r"--(?=[a-z])", "", str(error).replace("--seed", "random_state")),)
        raise


def given_data() -> Task:
    """The task whose result is the `data` that `compute` gets."""
    return custom.examples(Picked({}, {}), flops=0, memory=0)


def compute(plan: Plan, data: Any) -> dict[str, Any]:
    (finished,) = Scheduler([plan], data=data)
    return finished.results
