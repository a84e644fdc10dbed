"""All that a run has stored so far, and the choice among its trials."""

import dataclasses
import functools
import json
import statistics
from collections.abc import Iterable, Sequence

from sae_jax.reporting.metrics import Metric
from sae_jax.settings import show
from sae_jax.storage.records import ResultRecord, RunConfig, TrialRecord, Values
from sae_jax.storage.runs import RunFolder


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """Finished trials that differ only in their seed."""

    results: list[ResultRecord]

    @functools.cached_property
    def good(self) -> list[ResultRecord]:
        return [result for result in self.results if result["status"] == "ok"]

    @property
    def first(self) -> ResultRecord:
        return (self.good or self.results)[0]

    @property
    def failed(self) -> int:
        return len(self.results) - len(self.good)

    def numbers(self, column: str) -> list[float]:
        cells = (result["columns"].get(column) for result in self.good)
        return [cell for cell in cells if isinstance(cell, int | float)]

    def mean(self, column: str) -> float | None:
        return statistics.fmean(values) if (values := self.numbers(column)) else None

    def spread(self, column: str) -> float | None:
        return statistics.stdev(values) if len(values := self.numbers(column)) > 1 else None


@dataclasses.dataclass(frozen=True, eq=False)
class ScanPoint(SeedGroup):
    """One point of the scan."""

    values: Values
    """Those that tell it from the others."""
    task: str
    """The values that decide which problem it solves; empty where all settings solve one."""
    baseline: SeedGroup | None
    """The stronger plain method, with one result for each of `results`."""


@dataclasses.dataclass(frozen=True)
class Results:
    folder: RunFolder
    config: RunConfig
    metric: Metric
    settings: list[ScanPoint]
    drifting: list[str]
    """The settings for which `auto` chose differently as the scan went."""
    missing: int
    missing_baselines: int

    @property
    def scanned(self) -> list[str]:
        """The scanned settings, other than the seed."""
        return [name for name in self.config["scanned"] if name != "seed"]

    @property
    def validation(self) -> str:
        return f"val_{self.metric.name}"

    @property
    def test(self) -> str:
        return f"test_{self.metric.name}"

    @functools.cached_property
    def in_model(self) -> list[str]:
        return [c for c in self.metric.in_model if any(s.numbers(c) for s in self.settings)]

    @functools.cached_property
    def named(self) -> bool:
        """Whether the trials have more than one name."""
        return len({setting.first["name"] for setting in self.settings}) > 1

    @functools.cached_property
    def mixed_code(self) -> bool:
        parts = {item for s in self.settings for r in s.results for item in r["code"].items()}
        return len(parts) > len(dict(parts))

    @functools.cached_property
    def selected(self) -> list[ScanPoint]:
        """The best setting of each task, the task with the smallest values first."""
        best = {s.task: s for s in reversed(self.ranked(s for s in self.settings if s.good))}

        def size(setting: ScanPoint) -> list[float]:
            values = (setting.first["settings"].get(name) for name in self.config["task"])
            return [v if isinstance(v, int | float) else float("inf") for v in values]

        return sorted(best.values(), key=size)

    @property
    def best(self) -> ScanPoint | None:
        """What `models/best` is a copy of."""
        return self.selected[-1] if self.selected else None

    def label(self, setting: ScanPoint) -> str:
        """What tells this setting from the others."""
        parts = [setting.first["name"]] * self.named
        parts += [f"{name}={show(value)}" for name, value in setting.values.items()]
        return ", ".join(parts) or setting.first["name"]

    def ranked(self, settings: Iterable[ScanPoint]) -> list[ScanPoint]:
        return sorted(settings, key=functools.partial(_rank, self.metric))


def _rank(metric: Metric, seeds: SeedGroup) -> tuple[bool, bool, float]:
    """Best first by mean validation score. Settings with a failed seed come after the rest."""
    score = seeds.mean(metric.criterion)
    return seeds.failed > 0, score is None, -metric.sign * (score or 0)


def _differing(names: Iterable[str], results: Sequence[ResultRecord]) -> list[str]:
    return [n for n in names if len({show(r["settings"].get(n)) for r in results}) > 1]


def _drifting(config: RunConfig, finished: Sequence[tuple[TrialRecord, ResultRecord]]) -> list[str]:
    chosen: dict[tuple[str, str], set[str]] = {}
    for listed, result in finished:
        for name, value in result["settings"].items():
            if value is not None and listed["settings"].get(name, value) is None:
                chosen.setdefault((name, listed["name"]), set()).add(show(value))
    names = (name for (name, _), values in chosen.items() if len(values) > 1)
    return [name for name in dict.fromkeys(names) if name not in config["scanned"]]


def read_results(folder: RunFolder, metric: Metric) -> Results:
    folder.volume.refresh()
    config = folder.config()
    places = {place for listed in config["trials"] for place in listed["baselines"].values()}
    stored = set(folder.finished([*range(len(config["trials"])), *places]))
    finished = [
        (listed, folder.result(number))
        for number, listed in enumerate(config["trials"])
        if number in stored
    ]
    plain = {place: folder.result(place) for place in places if place in stored}
    drifting, points = (
        _drifting(config, finished),
        dict[str, list[tuple[TrialRecord, ResultRecord]]](),
    )
    tasks = _differing(config["task"], [result for _, result in finished])
    for listed, result in finished:
        identity = [result["name"], result["settings"] | {"seed": 0}]
        points.setdefault(json.dumps(identity, sort_keys=True), []).append((listed, result))

    def setting(members: list[tuple[TrialRecord, ResultRecord]]) -> ScanPoint:
        listed, resolved = members[0][0], members[0][1]["settings"]
        values = {
            name: listed["settings"].get(name) for name in config["scanned"] if name != "seed"
        }
        candidates = [
            SeedGroup([plain[trial["baselines"][name]] for trial, _ in members])
            for name in listed["baselines"]
            if all(trial["baselines"].get(name) in plain for trial, _ in members)
        ]
        return ScanPoint(
            [result for _, result in members],
            values | {name: resolved.get(name) for name in drifting},
            ", ".join(f"{name}={show(resolved.get(name))}" for name in tasks),
            min(candidates, key=functools.partial(_rank, metric), default=None),
        )

    missing = len(config["trials"]) - len(finished)
    settings = [setting(members) for members in points.values()]
    return Results(folder, config, metric, settings, drifting, missing, len(places) - len(plain))
