"""A progress bar on a terminal, plain lines in a log, and the request to stop."""

import contextvars
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import NoReturn

import tqdm

from sae_jax.engine.tasks import Task
from sae_jax.kernels.compiler import in_this_context
from sae_jax.optimize.process import History

_LOG_SECONDS = 30
_GRACE_SECONDS, _POLL_SECONDS = 0.5, 0.1
_BAR = "{desc:<18} {percentage:3.0f}% |{bar}| {elapsed} gone, {remaining} left"


class Interrupted(Exception):
    """The job stopped on request, with its work saved."""


class Progress:
    """Counts finished work in estimated operations. Threads may share it."""

    def __init__(self, visible: bool = False, stop: threading.Event | None = None) -> None:
        self.is_visible, self._can_stop = visible, stop is not None
        self.stop = stop or threading.Event()
        self.watch: Callable[[Task[object], History], None] | None = None
        """Is given each task's curves every few seconds, and when the task ends."""
        self._lock = threading.Lock()
        self._bar: tqdm.tqdm[NoReturn] | None = None
        self.begin([])

    def begin(self, tasks: Sequence[Task[object]]) -> None:
        self._total = sum(task.cost.flops for task in tasks) or 1.0
        self._done, self._fractions = 0.0, dict[str, float]()
        self._started = self._logged = time.monotonic()
        if self.is_visible and tasks and sys.stderr.isatty():
            self._bar = tqdm.tqdm(total=1.0, bar_format=_BAR, smoothing=0, miniters=0, leave=False)

    def update(self, task: Task[object], fraction: float) -> None:
        with self._lock:
            self._done += task.cost.flops * (fraction - self._fractions.get(task.key, 0.0))
            self._fractions[task.key] = fraction
            share, label = min(self._done / self._total, 1.0), task.stage.name.replace("_", " ")
            if self._bar is not None:
                self._bar.set_description_str(label, refresh=False)
                self._bar.update(share - self._bar.n)
            elif self.is_visible and share and time.monotonic() - self._logged > _LOG_SECONDS:
                self._logged = time.monotonic()
                gone = self._logged - self._started
                times = [tqdm.tqdm.format_interval(t) for t in (gone, gone / share - gone)]
                print(f"{share:4.0%} {label}: {times[0]} gone, {times[1]} left", file=sys.stderr)

    def raise_if_stopped(self) -> None:
        if self.stop.is_set():
            raise Interrupted

    def unless_stopped[R](self, work: Callable[[], R], grace: float = _GRACE_SECONDS) -> R:
        """Return `work()`, or raise `Interrupted` if it outlasts a stop by `grace` seconds.

        A long library call cannot be interrupted, so the work runs in a thread that a stop
        abandons. It must have nothing to save.
        """
        if not self._can_stop:
            return work()
        outcome = futures.Future[R]()

        @in_this_context
        def attempt() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=attempt, daemon=True, context=contextvars.copy_context()).start()
        while not (outcome.done() or self.stop.is_set()):
            futures.wait([outcome], _POLL_SECONDS)
        if not futures.wait([outcome], grace).done:
            raise Interrupted
        return outcome.result()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
