"""Several jobs on one run: each takes a slice of the trials, and the folder joins them."""

import dataclasses
from collections.abc import Sequence

import jax

from sae_jax.errors import UsageError, flag

_WEEK = 7 * 24 * 3600
"""How long a host that has finished waits for the rest; JAX would give up after five minutes."""


@dataclasses.dataclass(frozen=True)
class Slice:
    """Job `index` of `count`."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise UsageError(
                f"{flag('task_index')}={self.index} must be from 0 to one below "
                f"{flag('task_count')}={self.count}."
            )

    def of(self, order: Sequence[int]) -> Sequence[int]:
        """Its share of `order`, in one piece so that neighbours still share their stages."""
        start, stop = (-(-len(order) * i // self.count) for i in (self.index, self.index + 1))
        return order[start:stop]


def slice_of(
    index: int | None, count: int | None, distributed: bool, coordinator: str | None
) -> Slice:
    if distributed:
        return _join_hosts(coordinator, index, count)
    if (index is None) != (count is None):
        raise UsageError(f"{flag('task_index')} and {flag('task_count')} go together. Give both.")
    return Slice(index or 0, count or 1)


def _join_hosts(coordinator: str | None, index: int | None, count: int | None) -> Slice:
    """Start `jax.distributed`. JAX finds what is left unset on Slurm, Open MPI and Cloud TPU."""
    # JAX's own SIGTERM handler would swallow the signal that tells this job to save and exit.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if not jax.distributed.is_initialized():
            jax.distributed.initialize(coordinator, count, index, shutdown_timeout_seconds=_WEEK)
    except ValueError as error:
        raise UsageError(
            f"No cluster was found ({error}). Give {flag('coordinator')}, "
            f"{flag('task_index')} and {flag('task_count')}."
        ) from None
    return Slice(jax.process_index(), jax.process_count())
