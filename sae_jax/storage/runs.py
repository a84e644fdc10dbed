"""A run's folder: its configuration, its trials, and who may write to it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from sae_jax.errors import UsageError, flag
from sae_jax.settings.provenance import package_code
from sae_jax.storage import files, migrations, models, trees
from sae_jax.storage.records import FORMAT_VERSION, Card, Result, RunConfig, TrialId
from sae_jax.storage.stages import FolderStore

_LOCKS = ".locks"


class RunFolder:
    """Reads and writes one run. Every write is atomic, so a killed job leaves nothing half done."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.local_path(path)
        self.stages = FolderStore(self.path / "stages", package_code())

    @property
    def started(self) -> bool:
        return (self.path / "config.json").is_file()

    def config(self) -> RunConfig:
        if not self.started:
            raise UsageError(f"{self.path} holds no run: it has no config.json.")
        version, config = migrations.read_versioned(self.path / "config.json")
        return migrations.config_of_format_1(config) if version == 1 else config

    def write_config(self, config: RunConfig) -> None:
        content = files.to_json({"format_version": FORMAT_VERSION, **config})
        files.write_text(self.path / "config.json", content)

    def exclusive(self) -> filelock.BaseFileLock:
        """Held briefly, around changes to the files that jobs share."""
        return filelock.FileLock(self.path / _LOCKS / "folder", is_singleton=True)

    @contextlib.contextmanager
    def claim(self, task_index: int, task_count: int) -> Iterator[None]:
        """Work on one slice of the run. Only other slices of the same split may run beside it."""
        self._refuse_foreign_folder()
        mine = self.path / _LOCKS / f"{task_index}-of-{task_count}"
        with contextlib.ExitStack() as held:
            with self.exclusive():
                others = [path for path in mine.parent.glob("*-of-*") if _is_held(path)]
                if any(p == mine or not p.name.endswith(f"-of-{task_count}") for p in others):
                    raise UsageError(
                        f"Another job is writing to {self.path}. Wait for it, or change "
                        f"{flag('out')}."
                    )
                held.enter_context(filelock.FileLock(mine))
                if not others:
                    files.remove_leftovers(self.path)
            yield

    def _refuse_foreign_folder(self) -> None:
        if self.path.is_file():
            raise UsageError(f"{flag('out')}={self.path} is a file. Name a folder.")
        names = [path.name for path in self.path.glob("*") if not path.name.startswith(".")]
        if "config.json" in names:
            self.config()
        elif names:
            raise UsageError(f"{self.path} holds other files and no run. Give a new {flag('out')}.")

    def trial_path(self, trial: TrialId) -> Path:
        return self.path / "models" / str(trial)

    def has_result(self, trial: TrialId) -> bool:
        return files.is_whole(self.trial_path(trial) / "result.json")

    def has_trial(self, trial: TrialId) -> bool:
        """Whether it is finished and undamaged, so that it need not be trained again."""
        return models.is_whole(self.trial_path(trial), thorough=True)

    def save_trial(
        self, card: Card, weights: object, result: Result, rest: Mapping[str, object]
    ) -> None:
        path = self.trial_path(result["trial"])
        is_mended = path.exists()
        with files.scratch_for(path) if is_mended else files.atomic(path) as scratch:
            models.write_model(scratch, card, weights)
            (scratch / "result.json").write_text(files.to_json(result))
            for name, tree in rest.items():
                trees.write_tree(scratch / f"{name}.npz", tree)
            if is_mended:
                models.mirror(scratch, path)

    def result(self, trial: TrialId) -> Result:
        stored = files.read_json(self.trial_path(trial) / "result.json")
        return migrations.result_of_any_format(stored)

    def tree(self, trial: TrialId, name: str) -> trees.Tree:
        """One of a trial's .npz files; empty if it has none of that name."""
        path = self.trial_path(trial) / f"{name}.npz"
        return trees.read_tree(path) if path.exists() else {}

    def copy_trial(self, trial: TrialId, name: str) -> None:
        """Copy a trial to `models/NAME`, so that the folder can be shipped on its own."""
        models.mirror(self.trial_path(trial), self.trial_path(name))


def _is_held(path: Path) -> bool:
    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except filelock.Timeout:
        return True
