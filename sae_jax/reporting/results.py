"""The stored results of a run, grouped by scan point, and the selection of the best."""

import collections
import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Sequence
from typing import Self

from sae_jax.reporting.metrics import Metric
from sae_jax.settings import show
from sae_jax.storage.records import ResultRecord, TrialId, Values
from sae_jax.storage.runs import RunFolder


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """Finished trials that differ only in their seed. Statistics cover those that succeeded."""

    results: list[ResultRecord]

    @functools.cached_property
    def good(self) -> list[ResultRecord]:
        return [result for result in self.results if result["status"] == "ok"]

    @property
    def first(self) -> ResultRecord:
        """The trial that represents the group."""
        return (self.good or self.results)[0]

    @property
    def failed(self) -> int:
        return len(self.results) - len(self.good)

    @property
    def seconds(self) -> float:
        return round(sum(float(str(r["columns"]["seconds"])) for r in self.results), 3)

    def numbers(self, column: str) -> list[float]:
        cells = (result["columns"].get(column) for result in self.good)
        return [cell for cell in cells if isinstance(cell, int | float)]

    def mean(self, column: str) -> float | None:
        return statistics.fmean(values) if (values := self.numbers(column)) else None

    def stdev(self, column: str) -> float | None:
        return statistics.stdev(values) if len(values := self.numbers(column)) > 1 else None


@dataclasses.dataclass(frozen=True, eq=False)
class ScanPoint(SeedGroup):
    """One combination of settings, with all of its seeds."""

    values: Values
    """The settings that vary across the run."""
    task: str
    """The settings that define its problem, as text. Empty if the run has only one problem."""
    baseline: SeedGroup | None
    """The strongest baseline, with one result for each of `results`."""


class Results:
    """A run's configuration and results. The results are read on first use, or by `read`."""

    def __init__(self, folder: RunFolder, metric: Metric) -> None:
        folder.volume.refresh()
        self.folder, self.metric, self.config = folder, metric, folder.config()
        self.validation, self.test = f"val_{metric.name}", f"test_{metric.name}"
        self.scanned = [name for name in self.config["scanned"] if name != "seed"]
        self._trials = self.config["trials"]
        self._baselines = {place for t in self._trials for place in t["baselines"].values()}

    def read(self) -> Self:
        """Read the results now, so that trials which finish later are not seen."""
        _ = self._stored
        return self

    @functools.cached_property
    def _stored(self) -> dict[TrialId, ResultRecord]:
        finished = self.folder.finished([*range(len(self._trials)), *self._baselines])
        return {trial: self.folder.result(trial) for trial in finished}

    @functools.cached_property
    def finished(self) -> dict[int, ResultRecord]:
        """The results of the finished trials, by number and without the baselines."""
        return {n: result for n, result in self._stored.items() if isinstance(n, int)}

    @property
    def missing(self) -> int:
        return len(self._trials) - len(self.finished)

    @property
    def missing_baselines(self) -> int:
        return len(self._baselines - self._stored.keys())

    @functools.cached_property
    def varying_autos(self) -> list[str]:
        """The settings that were left on `auto`, and took different values across the scan."""
        return self._varying_autos({n: result["settings"] for n, result in self.finished.items()})

    def _varying_autos(self, resolved: dict[int, Values]) -> list[str]:
        chosen = collections.defaultdict(set)
        for number, settings in resolved.items():
            trial = self._trials[number]
            for name, value in settings.items():
                if value is not None and trial["settings"].get(name, value) is None:
                    chosen[name, trial["name"]].add(show(value))
        names = (name for (name, _), values in chosen.items() if len(values) > 1)
        return [name for name in dict.fromkeys(names) if name not in self.config["scanned"]]

    def _values(self, number: int, resolved: Values, autos: Sequence[str]) -> Values:
        given = self._trials[number]["settings"]
        return {n: given.get(n) for n in self.scanned} | {n: resolved.get(n) for n in autos}

    @functools.cached_property
    def points(self) -> list[ScanPoint]:
        """The scan points that have a finished trial."""
        groups, task_names = collections.defaultdict(list), []
        for number, result in self.finished.items():
            identity = [result["name"], result["settings"] | {"seed": 0}]
            groups[json.dumps(identity, sort_keys=True)].append(number)
        for name in self.config["task"]:
            if len({show(r["settings"].get(name)) for r in self.finished.values()}) > 1:
                task_names.append(name)
        return [self._point(numbers, task_names) for numbers in groups.values()]

    def _point(self, numbers: list[int], task_names: list[str]) -> ScanPoint:
        resolved = self.finished[numbers[0]]["settings"]
        places = [self._trials[number]["baselines"] for number in numbers]
        baselines = [
            SeedGroup([self._stored[own[name]] for own in places])
            for name in places[0]
            if all(own.get(name) in self._stored for own in places)
        ]
        return ScanPoint(
            results=[self.finished[number] for number in numbers],
            values=self._values(numbers[0], resolved, self.varying_autos),
            task=", ".join(f"{name}={show(resolved.get(name))}" for name in task_names),
            baseline=min(baselines, key=self.rank, default=None),
        )

    def rank(self, seeds: SeedGroup) -> tuple[bool, bool, float]:
        """A sort key: the best validation score first, and groups with a failed seed last."""
        score = seeds.mean(self.metric.criterion)
        return seeds.failed > 0, score is None, -self.metric.sign * (score or 0)

    @functools.cached_property
    def selected(self) -> list[ScanPoint]:
        """The best point of each task, ordered by the values of the task's settings."""
        ranked = sorted((point for point in self.points if point.good), key=self.rank)

        def task_values(point: ScanPoint) -> list[float]:
            values = map(point.first["settings"].get, self.config["task"])
            return [v if isinstance(v, int | float) else math.inf for v in values]

        return sorted({point.task: point for point in reversed(ranked)}.values(), key=task_values)

    @property
    def best(self) -> ScanPoint | None:
        """The point whose first trial is copied to `models/best`."""
        return self.selected[-1] if self.selected else None

    @functools.cached_property
    def optional_scores(self) -> list[str]:
        """Those of the metric's optional scores that this run has."""
        return [c for c in self.metric.optional_scores if any(p.numbers(c) for p in self.points)]

    @functools.cached_property
    def has_mixed_code(self) -> bool:
        """Whether the trials were made by different versions of the package or of a plug-in."""
        digests = {item for result in self.finished.values() for item in result["code"].items()}
        return len(digests) > len(dict(digests))

    @functools.cached_property
    def _has_several_names(self) -> bool:
        return len({trial["name"] for trial in self._trials}) > 1

    def _label(self, name: str, values: Values) -> str:
        settings = [f"{setting}={show(value)}" for setting, value in values.items()]
        return ", ".join([name] * self._has_several_names + settings)

    def label(self, point: ScanPoint) -> str:
        """The text that tells a point from the others."""
        return self._label(point.first["name"], point.values) or point.first["name"]

    def trial_label(self, number: int) -> str:
        """The same for one trial, with no result read. Empty if the trials differ only in seed."""
        resolved = {n: trial["resolved"] for n, trial in enumerate(self._trials)}
        values = self._values(number, resolved[number], self._varying_autos(resolved))
        return self._label(self._trials[number]["name"], values)
