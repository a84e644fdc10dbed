"""Several jobs on one run: each takes a slice of the trials, and the folder joins them.

Hosts joined by `jax.distributed` also start on one folder, stop together and leave together. They
talk through the coordinator's table of values, which JAX has no public name for. A collective
would need the devices, time out, and be deaf to signals.
"""

import contextlib
import dataclasses
import itertools
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from sae_jax.engine.progress import Interrupted
from sae_jax.errors import UsageError, flag
from sae_jax.storage.runs import RunFolder

_POLL_SECONDS = 0.2
_MARK, _UNSEEN, _DONE, _STOP = "mark", "unseen", "done", "stop"
_LEFT = "left"
_run_numbers = itertools.count()


def _connect(coordinator: str | None, index: int | None, count: int | None) -> None:
    """JAX finds what is left unset on Slurm, Open MPI and Cloud TPU."""
    # JAX's own SIGTERM handler would swallow the signal that tells this job to save and exit.
    jax.config.update("jax_enable_preemption_service", False)
    # JAX asks for the card of the task's rank on its node, but a task with one card knows it as 0.
    has_one_card = bool(re.fullmatch(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")))
    try:
        jax.distributed.initialize(coordinator, count, index, [0] if has_one_card else None)
    except ValueError as error:
        raise UsageError(
            f"No cluster was found ({error}). Give {flag('coordinator')}, "
            f"{flag('task_index')} and {flag('task_count')}."
        ) from None
    # Hosts list their devices to each other under a time limit, so no loading may come first.
    jax.local_devices()


class Hosts:
    """One run's conversation. Every host must start the same runs in the same order."""

    def __init__(
        self, coordinator: str | None, index: int | None, count: int | None, stop: threading.Event
    ) -> None:
        if not jax.distributed.is_initialized():
            _connect(coordinator, index, count)
        state = jax._src.distributed.global_state
        assert state.client is not None
        # On a TPU, `jax.process_index()` is the host's place in the slice, whatever it was told.
        self.index, self.count = state.process_id, state.num_processes
        self._table, self._stop = state.client, stop
        self._prefix = f"sae-jax/{next(_run_numbers)}"
        self._answered: set[str] = set()
        self._has_started = False

    def _say(self, topic: str, answer: str = "") -> None:
        """Only a host's first answer on a topic counts."""
        if topic not in self._answered:
            self._answered.add(topic)
            self._table.key_value_set(f"{self._prefix}/{topic}/{self.index}", answer, True)

    def _answers(self, topic: str) -> dict[int, str]:
        entries = self._table.key_value_dir_get(f"{self._prefix}/{topic}/")
        return {int(key.rpartition("/")[2]): answer for key, answer in entries}

    def _gather(self, topic: str) -> dict[int, str]:
        """It has no time limit: JAX ends every host once one stops answering."""
        while len(answers := self._answers(topic)) < self.count:
            time.sleep(_POLL_SECONDS)
        return answers

    def _exchange(self, topic: str, answer: str) -> dict[int, str]:
        self._say(topic, answer)
        answers = self._gather(topic)
        if self._stop.is_set() or self._answers(_STOP):
            raise Interrupted
        if gone := [index for index, said in answers.items() if said == _LEFT]:
            raise UsageError(f"Host {min(gone)} could not start, and its log says why.")
        return answers

    def check_shared(self, folder: RunFolder) -> None:
        """Refuse, on every host, unless each sees what each of the others writes to `folder`."""
        with folder.marked(mark := uuid.uuid4().hex):
            marks = self._exchange(_MARK, mark)
            unseen = folder.missing_marks(marks.values())
            missed = min((index for index in marks if marks[index] in unseen), default="")
            faults = self._exchange(_UNSEEN, str(missed))
        for index, other in sorted(faults.items()):
            if other:
                raise UsageError(
                    f"Hosts {index} and {other} do not see the same {folder.path}. Give "
                    f"{flag('out')} a folder that all hosts share, or a gs:// or s3:// address."
                )
        self._has_started = True

    def _pass_stop_on(self, leaving: threading.Event) -> None:
        """A host that left alone would have the others killed before they had saved."""
        while not leaving.wait(_POLL_SECONDS):
            if self._stop.is_set():
                self._say(_STOP)
            elif self._answers(_STOP):
                self._stop.set()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Leave only when all do. JAX's own wait at exit aborts every host after five minutes."""
        leaving = threading.Event()
        (relay := threading.Thread(target=self._pass_stop_on, args=[leaving], daemon=True)).start()
        try:
            yield
        except Interrupted, KeyboardInterrupt:
            self._say(_STOP)
            raise
        except Exception as error:
            if self._has_started:
                print(f"This host failed, and waits for the others: {error}", file=sys.stderr)
            raise
        finally:
            try:
                for topic in (_MARK, _UNSEEN, _DONE):
                    self._say(topic, _LEFT)
                self._gather(_DONE)
            finally:
                leaving.set()
                relay.join()
        if self._answers(_STOP):
            raise Interrupted


@dataclasses.dataclass(frozen=True)
class JobSlice:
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

    part: JobSlice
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
            yield Team(JobSlice(hosts.index, hosts.count), hosts)
    elif (index is None) != (count is None):
        raise UsageError(f"{flag('task_index')} and {flag('task_count')} go together. Give both.")
    else:
        yield Team(JobSlice(index or 0, count or 1))
