"""Several jobs on one run: each takes a slice of the trials, and the folder joins them."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sae_jax.engine.hosts import Hosts
from sae_jax.errors import UsageError, flag
from sae_jax.storage.runs import RunFolder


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


class Team(NamedTuple):
    """This job's slice and, under `jax.distributed`, its line to the others."""

    part: Slice
    hosts: Hosts | None = None

    def check_shared(self, folder: RunFolder) -> None:
        if self.hosts:
            self.hosts.check_shared(folder)


@contextlib.contextmanager
def joined(
    index: int | None,
    count: int | None,
    distributed: bool,
    coordinator: str | None,
    stop: threading.Event,
) -> Iterator[Team]:
    """Hosts leave the block together, and an array's tasks each in their own time."""
    if distributed or coordinator:
        with (hosts := Hosts(coordinator, index, count, stop)).together():
            yield Team(Slice(hosts.index, hosts.count), hosts)
    elif (index is None) != (count is None):
        raise UsageError(f"{flag('task_index')} and {flag('task_count')} go together. Give both.")
    else:
        yield Team(Slice(index or 0, count or 1))
