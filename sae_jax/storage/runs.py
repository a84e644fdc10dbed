"""A run's folder: its configuration, its trials, and who may write to it."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sae_jax.buckets.addresses import Address
from sae_jax.errors import UsageError, flag
from sae_jax.settings.provenance import package_code
from sae_jax.storage import files, migrations, models, trees
from sae_jax.storage.records import FORMAT_VERSION, ModelRecord, ResultRecord, RunConfig, TrialId
from sae_jax.storage.stages import FolderStore
from sae_jax.storage.volumes import LOCKS, local_file, volume_at, writing

_CONFIG = "config.json"


class RunFolder:
    """Reads and writes one run. Every write is atomic, so a killed job leaves nothing half done."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.volume = volume_at(path)
        self.path = self.volume.location
        self.stages = FolderStore(self.volume, package_code())
        self._unwritten: dict[str, OSError] = {}

    @property
    def started(self) -> bool:
        return local_file(self.volume, _CONFIG).is_file()

    def config(self) -> RunConfig:
        if not self.started:
            raise UsageError(f"{self.path} holds no run: it has no {_CONFIG}.")
        version, config = migrations.read_versioned(self.volume.root / _CONFIG)
        return migrations.config_of_format_1(config) if version == 1 else config

    def write_config(self, config: RunConfig) -> None:
        """In a bucket, it raises `Conflict` if another job has written since this one read."""
        content = files.to_json({"format_version": FORMAT_VERSION, **config}).encode()
        if not (self.started and (self.volume.root / _CONFIG).read_bytes() == content):
            with writing(self.volume, _CONFIG, if_unchanged=True) as scratch:
                scratch.write_bytes(content)

    @contextlib.contextmanager
    def claim(self, task_index: int, task_count: int) -> Iterator[None]:
        """Work on one slice of the run."""
        self.volume.refresh()
        self._refuse_foreign_folder()
        with self.volume.claim(task_index, task_count):
            self.stages = FolderStore(self.volume, package_code(), task_index, task_count)
            yield

    def _refuse_foreign_folder(self) -> None:
        if self.volume.is_file():
            raise UsageError(f"{flag('out')}={self.path} is a file. Name a folder.")
        names = [name for name in self.volume.names() if not name.startswith(".")]
        if _CONFIG in names:
            self.config()
        elif names:
            raise UsageError(f"{self.path} holds other files and no run. Give a new {flag('out')}.")

    @contextlib.contextmanager
    def marked(self, mark: str) -> Iterator[None]:
        """Leave a mark for a while, by which other hosts can tell that they see this folder."""
        self._refuse_foreign_folder()
        with writing(self.volume, f"{LOCKS}/{mark}") as scratch:
            scratch.write_text(mark)
        try:
            yield
        finally:
            self.volume.remove(f"{LOCKS}/{mark}")

    def missing_marks(self, marks: Iterable[str]) -> list[str]:
        self.volume.refresh()
        # By name, since NFS may list a folder from memory but has to ask about a new name.
        return [mark for mark in marks if not self.volume.is_whole(f"{LOCKS}/{mark}")]

    def trial_path(self, trial: TrialId) -> Path | Address:
        return self.path / _place(trial)

    def finished(self, trials: Iterable[TrialId]) -> list[TrialId]:
        """Those of `trials` whose results are stored."""
        names = {trial: f"{_place(trial)}/{models.RESULT}" for trial in trials}
        self.volume.fetch(*names.values())
        return [trial for trial, name in names.items() if files.is_whole(self.volume.root / name)]

    def has_trial(self, trial: TrialId) -> bool:
        """Whether all its files are there and undamaged, so that it need not be trained again."""
        return models.is_whole(self.volume, _place(trial))

    def save_trial(
        self, card: ModelRecord, weights: object, result: ResultRecord, rest: Mapping[str, object]
    ) -> None:
        with models.saving(self.volume, _place(result["trial"])) as scratch:
            models.write_model(scratch, card, weights)
            (scratch / models.RESULT).write_text(files.to_json(result))
            for name, tree in rest.items():
                trees.write_tree(scratch / f"{name}.npz", tree)

    def result(self, trial: TrialId) -> ResultRecord:
        stored = files.read_json(local_file(self.volume, f"{_place(trial)}/{models.RESULT}"))
        return migrations.result_of_any_format(stored)

    def tree(self, trial: TrialId, name: str) -> trees.Tree:
        """One of a trial's .npz files; empty if it has none of that name."""
        path = local_file(self.volume, f"{_place(trial)}/{name}.npz")
        return trees.read_tree(path) if path.exists() else {}

    def copy_trial(self, trial: TrialId, name: str) -> None:
        """Copy a trial to `models/NAME`, so that the folder can be shipped on its own."""
        with self.deferring(_place(name)):
            models.mirror(self.volume, _place(trial), _place(name))

    def write_derived(self, name: str, content: bytes) -> None:
        """Write a table, a figure or a page: a file that can be made again from the trials."""
        with self.deferring(name), writing(self.volume, name) as scratch:
            scratch.write_bytes(content)

    @contextlib.contextmanager
    def deferring(self, name: str) -> Iterator[None]:
        """A derived file that cannot be written, as when a spreadsheet holds it, stops no work."""
        try:
            yield
        except OSError as error:
            failure = OSError(f"Cannot write {self.path / name}: {error.strerror or error}")
            if name not in self._unwritten:
                print(f"{failure}. The job goes on without it.", file=sys.stderr)
            self._unwritten[name] = failure
        else:
            self._unwritten.pop(name, None)

    def raise_deferred(self) -> None:
        for failure in self._unwritten.values():
            raise failure


def _place(trial: TrialId) -> str:
    return f"models/{trial}"
