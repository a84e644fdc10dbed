"""Several jobs on one run: each takes a slice of the trials, and all write to one folder.

Hosts joined by `jax.distributed` also start, stop and leave together. They talk through the
coordinator's key-value store, which is a private part of JAX. A collective operation would need
the devices, time out, and ignore signals.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import override

import jax

from sae_jax.engine.progress import Interrupted
from sae_jax.errors import UsageError, flag
from sae_jax.storage.runs import RunFolder
from sae_jax.storage.volumes import LOCKS

_POLL_SECONDS = 0.2
_MARKER, _UNSEEN, _DONE, _STOP = "marker", "unseen", "done", "stop"
"""The topics on which hosts post messages."""
_LEFT = "left"
_run_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class JobSlice:
    """The trials of job `index` out of `count` jobs."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.count:
            raise UsageError(
                f"{flag('task_index')}={self.index} must be from 0 to one below "
                f"{flag('task_count')}={self.count}."
            )

    def of(self, order: Sequence[int]) -> Sequence[int]:
        """This job's part of `order`. It is contiguous, so neighbours still share their tasks."""
        start, stop = (math.ceil(len(order) * i / self.count) for i in (self.index, self.index + 1))
        return order[start:stop]


class Worker:
    """A job that works on its slice of a run, and talks to no other job."""

    def __init__(self, part: JobSlice) -> None:
        self.part = part

    def check_shared(self, folder: RunFolder) -> None:
        """Refuse, on every host, unless each sees what the others write to `folder`."""


def _connect(coordinator: str | None, index: int | None, count: int | None) -> None:
    """Start `jax.distributed`. On Slurm, Open MPI and Cloud TPU, JAX fills in what is None."""
    # JAX's own SIGTERM handler would swallow the signal that tells this job to save and exit.
    jax.config.update("jax_enable_preemption_service", False)
    # JAX picks the GPU by the task's rank on its node, but a task that sees one GPU knows it as 0.
    has_one_gpu = bool(re.fullmatch(r"[^,]+", os.environ.get("CUDA_VISIBLE_DEVICES", "")))
    try:
        jax.distributed.initialize(coordinator, count, index, [0] if has_one_gpu else None)
    except ValueError as error:
        raise UsageError(
            f"No cluster was found ({error}). Give {flag('coordinator')}, "
            f"{flag('task_index')} and {flag('task_count')}."
        ) from None
    # Hosts exchange their lists of devices under a time limit, so do it before loading any data.
    jax.local_devices()


class DistributedWorker(Worker):
    """One host under `jax.distributed`. All hosts must start the same runs in the same order."""

    def __init__(self, stop: threading.Event) -> None:
        state = jax._src.distributed.global_state
        assert state.client is not None
        # On a TPU, `jax.process_index()` is the host's place in the slice, whatever it was told.
        super().__init__(JobSlice(state.process_id, state.num_processes))
        self._client, self._stop = state.client, stop
        self._prefix = f"sae-jax/{next(_run_numbers)}"
        self._posted: set[str] = set()
        self._has_started = False

    def _post(self, topic: str, message: str = "") -> None:
        """Only a host's first message on a topic counts."""
        if topic not in self._posted:
            self._posted.add(topic)
            self._client.key_value_set(f"{self._prefix}/{topic}/{self.part.index}", message, True)

    def _messages(self, topic: str) -> dict[int, str]:
        entries = self._client.key_value_dir_get(f"{self._prefix}/{topic}/")
        return {int(key.rpartition("/")[2]): message for key, message in entries}

    def _wait_for_all(self, topic: str) -> dict[int, str]:
        # No time limit is needed, since JAX ends every host once one stops answering.
        while len(messages := self._messages(topic)) < self.part.count:
            time.sleep(_POLL_SECONDS)
        return messages

    def _exchange(self, topic: str, message: str) -> dict[int, str]:
        self._post(topic, message)
        messages = self._wait_for_all(topic)
        if self._stop.is_set() or self._messages(_STOP):
            raise Interrupted
        if gone := [host for host, said in messages.items() if said == _LEFT]:
            raise UsageError(f"Host {min(gone)} could not start, and its log says why.")
        return messages

    @override
    def check_shared(self, folder: RunFolder) -> None:
        folder.refuse_foreign_folder()
        volume, marker = folder.volume, f"{LOCKS}/{uuid.uuid4().hex}"
        with volume.writing(marker) as scratch:
            scratch.write_text(marker)
        try:
            markers = self._exchange(_MARKER, marker)
            volume.refresh()
            # NFS may list a folder from its cache, but has to ask the server about a new name.
            unseen = [host for host, name in markers.items() if not volume.is_intact(name)]
            first_unseen = self._exchange(_UNSEEN, str(min(unseen, default="")))
        finally:
            volume.remove(marker)
        for host, other in sorted(first_unseen.items()):
            if other:
                raise UsageError(
                    f"Hosts {host} and {other} do not see the same {folder.path}. Give "
                    f"{flag('out')} a folder that all hosts share, or a gs:// or s3:// address."
                )
        self._has_started = True

    def _relay_stop(self, leaving: threading.Event) -> None:
        """Stop all hosts when one stops. If it left alone, the rest would be killed unsaved."""
        while not leaving.wait(_POLL_SECONDS):
            if self._stop.is_set():
                self._post(_STOP)
            elif self._messages(_STOP):
                self._stop.set()

    @contextlib.contextmanager
    def leaving_together(self) -> Iterator[None]:
        """End the block only when all hosts do. JAX's own wait at exit lasts five minutes."""
        leaving = threading.Event()
        (relay := threading.Thread(target=self._relay_stop, args=[leaving], daemon=True)).start()
        try:
            yield
        except Interrupted, KeyboardInterrupt:
            self._post(_STOP)
            raise
        except Exception as error:
            if self._has_started:
                print(f"This host failed, and waits for the others: {error}", file=sys.stderr)
            raise
        finally:
            try:
                for topic in (_MARKER, _UNSEEN, _DONE):
                    self._post(topic, _LEFT)
                self._wait_for_all(_DONE)
            finally:
                leaving.set()
                relay.join()
        if self._messages(_STOP):
            raise Interrupted


@contextlib.contextmanager
def join_cluster(
    index: int | None,
    count: int | None,
    distributed: bool,
    coordinator: str | None,
    stop: threading.Event,
) -> Iterator[Worker]:
    """Yield this job's worker, after joining the other hosts if there are any."""
    if distributed or coordinator:
        if not jax.distributed.is_initialized():
            _connect(coordinator, index, count)
        with (worker := DistributedWorker(stop)).leaving_together():
            yield worker
    elif (index is None) != (count is None):
        raise UsageError(f"{flag('task_index')} and {flag('task_count')} go together. Give both.")
    else:
        yield Worker(JobSlice(index or 0, count or 1))
