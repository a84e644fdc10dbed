"""Long host stages that save their finished parts, and go on from them after a stop."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Concatenate

from sae_jax.engine.progress import Progress
from sae_jax.engine.tasks import Stage, Task
from sae_jax.settings import Config
from sae_jax.storage.stages import FolderStore, Store

PART_BYTES = 2**28
"""About as much as can be written in the time that a stop may take."""
_BRIEF_SECONDS = 10
"""A stage that ends this soon is cheaper to repeat than to save."""


class SavedParts:
    """The numbered parts of one task's result. A new one is due at least every `seconds`."""

    def __init__(
        self, task: Task[object], store: Store, progress: Progress, seconds: float
    ) -> None:
        self._task, self._store, self._progress, self._seconds = task, store, progress, seconds
        self._count = 0
        self._started = self._saved = time.monotonic()

    def _name(self, index: int) -> str:
        return f"part-{self._task.key}-{index}"

    def _names(self) -> Iterator[str]:
        return itertools.takewhile(self._store.__contains__, map(self._name, itertools.count()))

    def parts[T](self, kind: type[T]) -> Iterator[T]:
        """Yield what earlier attempts saved, in order. `add` continues after the last one read."""
        for name in self._names():
            yield self._store.read(name, kind)
            self._count += 1

    def is_due(self, unsaved_bytes: int, *, last: bool) -> bool:
        now = time.monotonic()
        is_large = unsaved_bytes >= PART_BYTES and now - self._started >= _BRIEF_SECONDS
        is_late = now - self._saved >= self._seconds or self._progress.stop.is_set()
        is_durable = isinstance(self._store, FolderStore)
        return is_durable and (is_large or is_late or (last and self._count > 0))

    def add(self, part: object) -> None:
        self._store.write(self._name(self._count), part)
        self._count, self._saved = self._count + 1, time.monotonic()

    def report(self, fraction: float) -> None:
        """Show progress. This raises `Interrupted` on a stop, so save what is due first."""
        self._progress.update(self._task, fraction)
        self._progress.raise_if_stopped()

    def drop(self) -> None:
        for name in reversed([*self._names()]):
            self._store.drop(name)


def resumable_stage[C: Config, R](
    function: Callable[Concatenate[C, SavedParts, ...], R],
) -> Stage[C, R]:
    """Mark a host stage that takes `SavedParts` in place of `report`. It must report often."""
    return Stage(function, on_host=True, is_resumable=True)
