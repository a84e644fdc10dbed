"""A run's folder: its configuration, its trials, and the files that are derived from them."""

import contextlib
import filecmp
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sae_jax.buckets.addresses import Address, locate
from sae_jax.buckets.copies import local_copy
from sae_jax.errors import UsageError, flag
from sae_jax.settings.provenance import package_digest
from sae_jax.storage import files, migrations, trees
from sae_jax.storage.records import FORMAT_VERSION, ModelRecord, ResultRecord, RunConfig, TrialId
from sae_jax.storage.stages import FolderStore
from sae_jax.storage.volumes import BucketVolume, Volume

MODEL, WEIGHTS = "model.json", "weights.npz"
_BEST = "models/best"


def local_model(place: str | os.PathLike[str]) -> Path:
    """A model's or a run's folder. From a bucket, only what `read_model` needs is copied."""
    if isinstance(found := locate(place), Path):
        return found
    return local_copy(found, [f"{_BEST}/{MODEL}", f"{_BEST}/{WEIGHTS}"], top_files=True)


def read_model(folder: Path) -> tuple[ModelRecord, trees.Tree] | None:
    """The record and weights in a model's folder, or of the selected model in a run's folder."""
    for candidate in (folder, folder / _BEST):
        if (candidate / MODEL).is_file():
            version, record = migrations.read_versioned(candidate / MODEL)
            stored = record, trees.read_tree(candidate / WEIGHTS)
            return migrations.model_of_format_1(*stored) if version == 1 else stored
    return None


_CONFIG, _RESULT = "config.json", "result.json"
_REQUIRED = (MODEL, WEIGHTS, _RESULT)
_OPTIONAL = ("history.npz", "predictions.npz", "exhibits.npz", "units.npz")


def _trial_files(folder: Path) -> list[str]:
    return [*_REQUIRED, *(name for name in _OPTIONAL if (folder / name).exists())]


class RunFolder:
    """Reads and writes one run. Every write is atomic, so a killed job leaves nothing half done."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = locate(path)
        self.volume = Volume(self.path) if isinstance(self.path, Path) else BucketVolume(self.path)
        self.stages = FolderStore(self.volume, package_digest())
        self._deferred: dict[str, OSError] = {}

    @property
    def started(self) -> bool:
        return self.volume.local_file(_CONFIG).is_file()

    def config(self) -> RunConfig:
        if not self.started:
            raise UsageError(f"{self.path} holds no run: it has no {_CONFIG}.")
        version, config = migrations.read_versioned(self.volume.root / _CONFIG)
        return migrations.config_of_format_1(config) if version == 1 else config

    def write_config(self, config: RunConfig) -> None:
        """In a bucket, this raises `WriteConflict` if another job wrote since this one read."""
        content = files.to_json({"format_version": FORMAT_VERSION, **config}).encode()
        if not (self.started and (self.volume.root / _CONFIG).read_bytes() == content):
            with self.volume.writing(_CONFIG, if_unchanged=True) as scratch:
                scratch.write_bytes(content)

    @contextlib.contextmanager
    def claim(self, task_index: int, task_count: int) -> Iterator[None]:
        """Reserve one slice of the run for this job."""
        self.volume.refresh()
        self.refuse_foreign_folder()
        with self.volume.claim(task_index, task_count):
            self.stages = FolderStore(self.volume, package_digest(), task_index, task_count)
            yield

    def refuse_foreign_folder(self) -> None:
        """Raise unless the folder is new, empty, or a run that this release can read."""
        if self.volume.is_file():
            raise UsageError(f"{flag('out')}={self.path} is a file. Name a folder.")
        names = [name for name in self.volume.names() if not name.startswith(".")]
        if _CONFIG in names:
            self.config()
        elif names:
            raise UsageError(f"{self.path} holds other files and no run. Give a new {flag('out')}.")

    def trial_path(self, trial: TrialId) -> Path | Address:
        return self.path / f"models/{trial}"

    def finished(self, trials: Iterable[TrialId]) -> list[TrialId]:
        """Those of `trials` whose results are stored."""
        names = {trial: f"models/{trial}/{_RESULT}" for trial in trials}
        self.volume.fetch(*names.values())
        return [trial for trial, name in names.items() if files.is_intact(self.volume.root / name)]

    def has_trial(self, trial: TrialId) -> bool:
        """Whether all its files are there and undamaged, so that it need not be trained again."""
        names = _trial_files(self.volume.root / f"models/{trial}")
        return all(self.volume.is_intact(f"models/{trial}/{name}", thorough=True) for name in names)

    def result(self, trial: TrialId) -> ResultRecord:
        stored = files.read_json(self.volume.local_file(f"models/{trial}/{_RESULT}"))
        return migrations.RESULT_DEFAULTS | stored

    def tree(self, trial: TrialId, name: str) -> trees.Tree:
        """The content of a trial's NAME.npz, or an empty dict if it has none."""
        path = self.volume.local_file(f"models/{trial}/{name}.npz")
        return trees.read_tree(path) if path.exists() else {}

    def save_trial(
        self, model: ModelRecord, weights: object, result: ResultRecord, rest: Mapping[str, object]
    ) -> None:
        """Store a trial, with each tree of `rest` as NAME.npz. A damaged trial is repaired."""
        place = f"models/{result['trial']}"
        exists = (path := self.volume.root / place).exists()
        with files.scratch_for(path) if exists else files.atomic(path) as scratch:
            scratch.mkdir()
            (scratch / MODEL).write_text(files.to_json({"format_version": FORMAT_VERSION, **model}))
            (scratch / _RESULT).write_text(files.to_json(result))
            for name, tree in {"weights": weights, **rest}.items():
                trees.write_tree(scratch / f"{name}.npz", tree)
            if exists:
                self._replace_files(scratch, place, _trial_files(scratch))
                return
        # A bucket shows files one by one, so the result, which marks the trial finished, is last.
        self.volume.publish(f"{place}/{name}" for name in _trial_files(path) if name != _RESULT)
        self.volume.publish([f"{place}/{_RESULT}"])

    def copy_trial(self, trial: TrialId, name: str) -> None:
        """Copy a trial's files to `models/NAME`, and leave whatever else the user keeps there."""
        places = f"models/{trial}", f"models/{name}"
        source, target = (self.volume.root / place for place in places)
        with self.deferring_errors(places[1]):
            self.volume.fetch(*(f"{at}/{file}" for at in places for file in _REQUIRED + _OPTIONAL))
            same, _, _ = filecmp.cmpfiles(source, target, _trial_files(source), shallow=False)
            filecmp.clear_cache()
            changed = [file for file in _trial_files(source) if file not in same]
            if changed and self.has_trial(trial):
                self._replace_files(source, places[1], changed)

    def _replace_files(self, source: Path, place: str, names: list[str]) -> None:
        # model.json is removed first and written last, so two models are never read as one.
        self.volume.remove(f"{place}/{MODEL}")
        for name in [*(name for name in names if name != MODEL), MODEL]:
            with self.volume.writing(f"{place}/{name}") as scratch:
                shutil.copyfile(source / name, scratch)

    def write_derived(self, name: str, content: bytes) -> None:
        """Write a table, a figure or a page: a file that can be made again from the trials."""
        with self.deferring_errors(name), self.volume.writing(name) as scratch:
            scratch.write_bytes(content)

    @contextlib.contextmanager
    def deferring_errors(self, name: str) -> Iterator[None]:
        """Keep a failure to write a derived file for `raise_deferred`, so that training goes on.

        This happens when a spreadsheet holds the file open, for example.
        """
        try:
            yield
        except OSError as error:
            failure = OSError(f"Cannot write {self.path / name}: {error.strerror or error}")
            if name not in self._deferred:
                print(f"{failure}. The job goes on without it.", file=sys.stderr)
            self._deferred[name] = failure
        else:
            self._deferred.pop(name, None)

    def raise_deferred(self) -> None:
        for failure in self._deferred.values():
            raise failure
