"""Curves for TensorBoard, written while the trials train."""

import collections
import threading
import time
from collections.abc import Mapping

import numpy as np

from sae_jax.engine.scheduler import Plan
from sae_jax.engine.tasks import Task, walk
from sae_jax.optimize.process import History
from sae_jax.storage.runs import RunFolder

_FOLDER = "tensorboard"
_PUBLISH_SECONDS = 30


class TensorBoardLog:
    """One folder of events for each trial. A task that trials share appears in each of them."""

    def __init__(self, folder: RunFolder, plans: Mapping[str, Plan[object]]) -> None:
        from tensorboardX import SummaryWriter

        self._folder, self._events = folder, folder.volume.root / _FOLDER
        self._open = lambda trial: SummaryWriter(str(self._events / trial), flush_secs=1)
        self._writers: dict[str, SummaryWriter] = {}
        self._lock, self._published = threading.Lock(), time.monotonic()
        self._last_steps: dict[tuple[str, str], int] = {}
        self._tags = collections.defaultdict(list)
        for trial, plan in plans.items():
            counts = collections.Counter[str]()
            for task in walk(plan):
                counts[name := task.stage.name] += 1
                tag = name if counts[name] == 1 else f"{name}_{counts[name]}"
                self._tags[task.key].append((trial, tag))

    def __call__(self, task: Task[object], history: History) -> None:
        """Write the points of a task's curves that are new since the last call."""
        curves = {name: np.asarray(curve) for name, curve in history.items() if name != "epoch"}
        steps = curves.pop("step", np.empty(0))
        with self._lock:
            for name, curve in curves.items():
                last = self._last_steps.get((task.key, name), 0)
                is_new = np.isfinite(curve) & (steps > last)
                self._last_steps[task.key, name] = steps[is_new].max(initial=last)
                for trial, tag in self._tags[task.key]:
                    if trial not in self._writers:
                        self._writers[trial] = self._open(trial)
                    for step, value in zip(steps[is_new], curve[is_new], strict=True):
                        self._writers[trial].add_scalar(f"{tag}/{name}", float(value), int(step))
            if time.monotonic() - self._published > _PUBLISH_SECONDS:
                self._published = time.monotonic()
                self._publish(*self._writers)

    def _publish(self, *trials: str) -> None:
        with self._folder.deferring_errors(_FOLDER):
            self._folder.volume.publish(
                f"{_FOLDER}/{trial}/{path.name}"
                for trial in trials
                for path in (self._events / trial).iterdir()
            )

    def close(self, *trials: str) -> None:
        """Finish the files of these trials, or by default of all."""
        with self._lock:
            for trial in trials or list(self._writers):
                if trial in self._writers:
                    self._writers.pop(trial).close()
                    self._publish(trial)
