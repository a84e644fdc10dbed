"""What a harvest asks of the model's process, and the plan that it answers with."""

import dataclasses
import numbers
from typing import NamedTuple

from sae_jax.errors import UsageError, flag


@dataclasses.dataclass(frozen=True)
class HarvestRequest:
    model: str
    data: str
    hook: tuple[str, ...]
    tokens: int | None
    context: int | None
    pool: str | None
    dtype: str | None

    def __post_init__(self) -> None:
        if not self.model:
            raise UsageError(f"Give {flag('model')}: a Hugging Face name, or a model's folder.")
        for name, allowed in (("pool", ("mean", "first")), ("dtype", ("float16", "float32"))):
            if (value := getattr(self, name)) not in (None, *allowed):
                raise UsageError(
                    f"{flag(name)}={value} is not possible: give {' or '.join(allowed)}."
                )
        for name in ("tokens", "context"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Integral) and int(value) > 0):
                raise UsageError(f"{flag(name)}={value} is not possible: give a positive count.")


class HarvestPlan(NamedTuple):
    hooks: list[str]
    rows: int
    tokens: int
    size: int
    """The bytes of all shards."""
    device: str
    revision: str | None
