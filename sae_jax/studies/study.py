"""What a study is: all that the runner, the report and the command line may know of one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from sae_jax.data import Dataset, Schema, Source
from sae_jax.data.harvested import Origin
from sae_jax.engine.tasks import Task
from sae_jax.errors import UsageError
from sae_jax.ops.batches import Report
from sae_jax.optimize.process import Status
from sae_jax.reporting.metrics import Estimate, Metric
from sae_jax.reporting.panels import Panel
from sae_jax.reporting.results import Results
from sae_jax.settings import Settings, Value
from sae_jax.storage.trees import Tree
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.presets import Preset


class TrialResult(Protocol):
    """The result of a study's plan. The rest of it is the study's own."""

    @property
    def weights(self) -> object:
        """What is saved: a named tuple of arrays."""

    @property
    def status(self) -> Status: ...


class Evaluation(NamedTuple):
    """One model on the held-out rows of its data."""

    validation: float | None
    outputs: np.ndarray
    truth: np.ndarray
    """What the metric compares the test rows' `outputs` with."""


class ImportedModel(NamedTuple):
    """A model that another library saved."""

    settings: Settings
    weights: object
    schemas: Sequence[Schema]
    origin: Origin


class EvaluatedFold[R: TrialResult](NamedTuple):
    scored: Evaluation
    data: Dataset
    result: R
    predictor: Predictor


class HeldOutResults[R: TrialResult](NamedTuple):
    """Every test row of a trial, from one split or from all folds."""

    parts: Sequence[EvaluatedFold[R]]
    estimate: Estimate
    tallies: np.ndarray
    """What each row adds to the metric's sums."""

    def joined(self, pick: Callable[[Evaluation, Dataset], np.ndarray]) -> np.ndarray:
        return np.concatenate([pick(part.scored, part.data) for part in self.parts])

    @property
    def outputs(self) -> np.ndarray:
        return self.joined(lambda scored, _: scored.outputs)

    @property
    def truth(self) -> np.ndarray:
        return self.joined(lambda scored, _: scored.truth)

    @property
    def ids(self) -> np.ndarray:
        return self.joined(lambda _, data: data.test.ids)

    @property
    def groups(self) -> np.ndarray:
        return self.joined(lambda _, data: data.test.groups)


class Outcome(NamedTuple):
    """What one trial showed, beyond its scores."""

    columns: Mapping[str, object]
    """Cells of results.csv."""
    history: Mapping[str, object]
    predictions: Mapping[str, np.ndarray]
    panels: Mapping[str, Panel]
    findings: Sequence[str] = ()
    has_interval: bool = True
    """False where the groups of test rows turn out to depend on each other."""


class Study[S: Settings, R: TrialResult](Protocol):
    """`S` is its settings, and `R` the result of its plan."""

    name: str
    settings: type[S]
    presets: Mapping[str, Preset]
    metric: Metric
    sizes: tuple[str, ...]
    """The settings to lower when memory is short."""
    task: tuple[str, ...] = ("train_size",)
    """The settings that change the problem itself. Trials that differ in one never compete."""
    paired: bool = False
    """Whether it reads more than one view."""
    adjusts: bool = False
    """Whether its tables may be transformed, and freed of confounds."""
    takes_models: bool = False
    """Whether its data may be the activations that `harvest` takes."""
    encodes_each_view: bool = False
    predicts: bool = True
    classifies: bool = True
    """Whether its models predict the data's classes, if that has any."""
    phases: Mapping[str, tuple[str, ...]] = {}
    """Columns of seconds, each with the names of its stages."""
    checks: Mapping[str, Callable[[S, Dataset], str]] = {}
    """Flags that check something before training. Each function's docstring is its help."""

    def default_preset(self, data: Dataset) -> str | None:
        """For a command that names none."""
        return None

    def implied(self, given: Mapping[str, object]) -> Mapping[str, object]:
        """The given settings, with those that follow from them."""
        return given

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        """The data of a command that gives or scans the `named` settings."""

    def resolve(self, s: S, data: Dataset) -> S:
        """The settings with `auto` filled in for all folds, or a `UsageError`."""

    def baselines(self, given: S, resolved: S) -> Mapping[str, S]:
        """Plain methods on the same task, by name. The strongest on validation data counts."""

    def later_baselines(self, s: S, columns: Mapping[str, Value]) -> Mapping[str, S]:
        """For a trial that had none, because they depend on its results."""
        return {}

    def plan(self, s: S, data: Dataset) -> Task[R]:
        """The work of one trial on one fold. No task may read the test targets."""

    def settled(self, s: S, result: R) -> S:
        """The settings of the model that training chose."""
        return s

    def origin(self, s: S, data: Dataset) -> Origin:
        """Where a model's rows were harvested."""
        return data.harvested.origin if data.harvested else {}

    def restore(self, s: S, weights: Tree, schemas: Sequence[Schema]) -> Predictor: ...

    def score(self, predictor: Predictor, result: R, data: Dataset) -> Evaluation: ...

    def aligned(
        self, final: Predictor, parts: list[EvaluatedFold[R]], data: Dataset
    ) -> list[EvaluatedFold[R]]:
        """The folds' outputs in the terms of the final model, where those can differ."""
        return parts

    def describe(self, s: S, result: R, data: Dataset, held_out: HeldOutResults[R]) -> Outcome:
        """Under cross-validation, `result` is the model of all rows."""

    def compare(self, results: Results) -> Mapping[str, Panel]:
        """Its own figures of a whole run."""
        return {}

    def pages(
        self, predictor: Predictor, data: Dataset, title: str, report: Report
    ) -> Mapping[str, bytes]:
        """Files that show one model at work on the data, by name."""
        return {}

    def export(
        self, s: S, predictor: Predictor, origin: Origin, library: str
    ) -> Mapping[str, bytes]:
        """A model as the files of another library, by name."""
        raise UsageError(f"A {self.name} model has no form that another library loads.")

    def adopt(self, place: Path) -> ImportedModel | None:
        """The model in such files, if this is one."""
        return None


AnyStudy = Study[Any, Any]
