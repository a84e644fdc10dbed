"""A run's folder: its configuration, its trials, and who may write to it."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from sae_jax.errors import UsageError
from sae_jax.settings import show
from sae_jax.storage import files
from sae_jax.storage.models import FORMAT_VERSION, read_versioned, write_model
from sae_jax.storage.stages import FolderStore

BASELINE = "baseline"
TrialId = int | str
_LOCKS = ".locks"


class RunFolder:
    """Reads and writes one run. Every write is atomic, so a killed job leaves nothing half done."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stages = FolderStore(path / "stages")

    def config(self) -> dict[str, Any]:
        if not (self.path / "config.json").is_file():
            raise UsageError(f"{self.path} holds no run: it has no config.json.")
        return read_versioned(self.path / "config.json")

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
                        f"Another job is writing to {self.path}. Wait for it, or change --out."
                    )
                held.enter_context(filelock.FileLock(mine))
                if not others:
                    for leftover in list(self.path.rglob(f".*{files.PARTIAL}")):
                        files.remove(leftover)
            yield

    def _refuse_foreign_folder(self) -> None:
        if self.path.is_file():
            raise UsageError(f"--out={self.path} is a file. Name a folder.")
        names = [path.name for path in self.path.glob("*") if not path.name.startswith(".")]
        if "config.json" in names:
            self.config()
        elif names:
            raise UsageError(f"{self.path} holds other files and no run. Give a new --out.")

    def register(self, config: dict[str, Any], trials: Sequence[dict[str, Any]]) -> list[int]:
        """Record a command, and number its trials (each a `name` and its `settings`)."""
        with self.exclusive():
            known: list[dict[str, Any]] = []
            if (self.path / "config.json").exists():
                stored = self.config()
                scanned = list(dict.fromkeys(stored["scanned"] + config["scanned"]))
                self._refuse_changes(stored, config, trials, scanned)
                known, config = stored["trials"], stored | {"scanned": scanned}
            numbers = {_identity(trial): number for number, trial in enumerate(known)}
            for trial in trials:
                if numbers.setdefault(_identity(trial), len(known)) == len(known):
                    known.append(trial)
            content = {"format_version": FORMAT_VERSION} | config | {"trials": known}
            files.write_text(self.path / "config.json", files.to_json(content))
        return [numbers[_identity(trial)] for trial in trials]

    def _refuse_changes(
        self, stored: dict, config: dict, trials: Sequence[dict], scanned: list[str]
    ) -> None:
        changes = [
            f"{name} {stored[name] or 'unset'}, not {config[name] or 'unset'}"
            for name in ("study", "preset", "x64")
            if stored[name] != config[name]
        ]
        if stored["data"]["fingerprint"] != config["data"]["fingerprint"]:
            changes.append(f"other data ({stored['data']['source']})")
        before = {trial["name"]: trial["settings"] for trial in stored["trials"]}
        now = {trial["name"]: trial["settings"] for trial in trials}
        # A trial that --only adds has no earlier self, so the flags themselves must agree too.
        pairs = [(before[name], now[name]) for name in now if name in before]
        for old, new in [] if changes else pairs or [(stored["flags"], config["flags"])]:
            changes += [
                f"--{name}={show(old.get(name))}, not {show(new.get(name))}"
                for name in dict.fromkeys([*old, *new])
                if name not in scanned and old.get(name) != new.get(name)
            ]
        if changes:
            found = "; ".join(list(dict.fromkeys(changes))[:3])
            raise UsageError(f"{self.path} holds a run with {found}. Give a new --out.")

    def trial_path(self, trial: TrialId) -> Path:
        return self.path / "models" / str(trial)

    def has_trial(self, trial: TrialId) -> bool:
        return self.trial_path(trial).is_dir()

    def save_trial(
        self, trial: TrialId, card: dict, weights: Any, result: dict, trees: dict[str, Any]
    ) -> None:
        with files.atomic(self.trial_path(trial)) as scratch:
            write_model(scratch, card, weights)
            (scratch / "result.json").write_text(files.to_json(result))
            for name, tree in trees.items():
                files.write_tree(scratch / f"{name}.npz", tree)

    def result(self, trial: TrialId) -> dict[str, Any]:
        return files.read_json(self.trial_path(trial) / "result.json")

    def tree(self, trial: TrialId, name: str) -> Any:
        return files.read_tree(self.trial_path(trial) / f"{name}.npz")

    def mark_best(self, trial: int) -> None:
        """Copy a trial to `models/best`, so that the folder can be shipped on its own."""
        best = self.trial_path("best")
        if (best / "result.json").exists() and self.result("best")["trial"] == trial:
            return
        with files.atomic(best) as scratch:
            shutil.copytree(self.trial_path(trial), scratch)
            if best.exists():
                files.remove(best.rename(scratch.with_name(f".old{scratch.name}")))


def _identity(trial: dict[str, Any]) -> str:
    return json.dumps([trial["name"], trial["settings"]], sort_keys=True)


def _is_held(path: Path) -> bool:
    try:
        with filelock.FileLock(path, blocking=False):
            return False
    except filelock.Timeout:
        return True
