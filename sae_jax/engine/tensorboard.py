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
    """One folder of events for each trial. A stage that trials share appears in each of them."""

    def __init__(self, folder: RunFolder, plans: Mapping[str, Plan[object]]) -> None:
        from tensorboardX import SummaryWriter

        self._folder, self._published = folder, time.monotonic()
        events = folder.volume.root / _FOLDER
        self._open = lambda trial: SummaryWriter(str(events / trial), flush_secs=1)
        self._writers: dict[str, SummaryWriter] = {}
        self._lock = threading.Lock()
        self._written: dict[tuple[str, str], int] = collections.defaultdict(int)
        self._places = collections.defaultdict(list)
        for trial, plan in plans.items():
            counts = collections.Counter[str]()
            for task in walk(plan):
                counts[name := task.stage.name] += 1
                tag = name if counts[name] == 1 else f"{name}_{counts[name]}"
                self._places[task.key].append((trial, tag))

    def __call__(self, task: Task[object], history: History) -> None:
        curves = {name: np.asarray(curve) for name, curve in history.items() if name != "epoch"}
        steps = curves.pop("step", np.empty(0))
        with self._lock:
            for name, curve in curves.items():
                fresh = np.isfinite(curve) & (steps > self._written[task.key, name])
                for trial, tag in self._places[task.key]:
                    if trial not in self._writers:
                        self._writers[trial] = self._open(trial)
                    for step, value in zip(steps[fresh], curve[fresh], strict=True):
                        self._writers[trial].add_scalar(f"{tag}/{name}", float(value), int(step))
                self._written[task.key, name] = steps[fresh].max(
                    initial=self._written[task.key, name]
                )
            if time.monotonic() - self._published > _PUBLISH_SECONDS:
                self._published = time.monotonic()
                self._publish(*self._writers)

    def _publish(self, *trials: str) -> None:
        volume = self._folder.volume
        paths = (path for trial in trials for path in (volume.root / _FOLDER / trial).iterdir())
        with self._folder.deferring(_FOLDER):
            volume.publish(path.relative_to(volume.root).as_posix() for path in paths)

    def close(self, *trials: str) -> None:
        """Finish these trials' files, or all of them."""
        with self._lock:
            for trial in trials or list(self._writers):
                if trial in self._writers:
                    self._writers.pop(trial).close()
                    self._publish(trial)
