"""The `Study` protocol, which is all that the runner, the report and the command line rely on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from sae_jax.data import Dataset, Schema, Source
from sae_jax.data.harvested import Origin
from sae_jax.engine.tasks import Task
from sae_jax.errors import UsageError
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.optimize.process import Status
from sae_jax.reporting.metrics import Estimate, Metric
from sae_jax.reporting.panels import Panel
from sae_jax.reporting.results import Results
from sae_jax.settings import Settings, Value
from sae_jax.storage.trees import Tree
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.presets import Preset


class TrialResult(Protocol):
    """The result of a study's final task. It may have any further fields."""

    @property
    def weights(self) -> object:
        """The model to save, as a named tuple of arrays."""

    @property
    def status(self) -> Status:
        """Whether training converged, stopped short or diverged."""


class Evaluation(NamedTuple):
    """One model's validation score, and its outputs on the test rows."""

    validation: float | None
    outputs: np.ndarray
    truth: np.ndarray
    """What the metric compares `outputs` with."""


class ImportedModel(NamedTuple):
    """A model that another library saved."""

    settings: Settings
    weights: object
    schemas: Sequence[Schema]
    origin: Origin


class EvaluatedFold[R: TrialResult](NamedTuple):
    """One fold's model, with its data and its evaluation."""

    scored: Evaluation
    data: Dataset
    result: R
    predictor: Predictor


class HeldOutResults[R: TrialResult](NamedTuple):
    """A trial's results on all of its test rows, from one split or from every fold."""

    parts: Sequence[EvaluatedFold[R]]
    estimate: Estimate
    tallies: np.ndarray
    """Each row's contribution to the metric's sums."""

    def joined(self, pick: Callable[[Evaluation, Dataset], np.ndarray]) -> np.ndarray:
        """Concatenate the arrays that `pick` takes from each fold."""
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
    """What is stored of a trial, besides its model and its scores."""

    columns: Mapping[str, object]
    """Further columns of results.csv."""
    history: Mapping[str, object]
    """The training curves, for history.npz."""
    predictions: Mapping[str, np.ndarray]
    """Arrays about the test rows, for predictions.npz."""
    panels: Mapping[str, Panel]
    """The figures and tables, by file name."""
    findings: Sequence[str] = ()
    """Sentences for the report."""
    has_interval: bool = True
    """False if the groups of test rows proved to be dependent, which invalidates an interval."""


class Study[S: Settings, R: TrialResult](Protocol):
    """One kind of experiment. `S` is its settings class, and `R` the result of its final task.

    The methods are listed in the order in which a run calls them. It loads the data once, resolves
    and plans each trial, and has the engine compute the tasks. It then restores each fold's model,
    scores it, and describes the trial. A study must define the methods that have no body here.
    """

    name: str
    settings: type[S]
    presets: Mapping[str, Preset]
    metric: Metric
    sizes: tuple[str, ...]
    """The settings that an error message suggests lowering when memory is short."""
    task: tuple[str, ...] = ("train_size",)
    """The settings that change the problem itself. Trials that differ in one never compete."""
    paired: bool = False
    """Whether it reads more than one view."""
    takes_confounds: bool = False
    """Whether it takes `transform` and `confounds`."""
    reads_activations: bool = False
    """Whether it takes `model`, whose activations on the data are then harvested."""
    encodes_each_view: bool = False
    """Whether its models have an encoder for each view."""
    predicts: bool = True
    """Whether its models give predictions as well as features."""
    classifies: bool = True
    """Whether those predictions are classes, if the data has any."""
    phases: Mapping[str, tuple[str, ...]] = {}
    """Timing columns of results.csv, each with the stages whose seconds it adds up."""
    checks: Mapping[str, Callable[[S, Dataset], str]] = {}
    """Flags that print a check before training. Each function's docstring is its flag's help."""

    def implied(self, given: Mapping[str, object]) -> Mapping[str, object]:
        """Add the settings that follow from the given ones, such as a starting model's width."""
        return given

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        """Read and split the data. `named` lists the settings that the user gave or scans."""

    def default_preset(self, data: Dataset) -> str | None:
        """Choose a preset for this data, where the user named none."""
        return None

    def resolve(self, s: S, data: Dataset) -> S:
        """Fill in each `auto`, once for all folds. Raise `UsageError` for impossible settings."""

    def plan(self, s: S, data: Dataset) -> Task[R]:
        """Build one trial's task graph on one fold. No task may read the test targets."""

    def baselines(self, given: S, resolved: S) -> Mapping[str, S]:
        """The settings of simple methods for the same task. The one that validates best counts."""

    def final_settings(self, s: S, result: R) -> S:
        """The settings to save with the model, which differ if training chose another method."""
        return s

    def restore(self, s: S, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        """Build a predictor from weights in their stored form, as plain dicts and lists."""

    def origin(self, s: S, data: Dataset) -> Origin:
        """The network and the hook that the training rows were harvested from, if any."""
        return data.harvested.origin if data.harvested else {}

    def score(self, predictor: Predictor, result: R, data: Dataset) -> Evaluation:
        """Run one fold's model on that fold's test rows."""

    def aligned(
        self, final: Predictor, parts: list[EvaluatedFold[R]], data: Dataset
    ) -> list[EvaluatedFold[R]]:
        """Match each fold's outputs to the `final` model's, where order or sign is arbitrary."""
        return parts

    def describe(self, s: S, result: R, data: Dataset, held_out: HeldOutResults[R]) -> Outcome:
        """Make a trial's columns, panels and findings. `result` is that of the final model."""

    def later_baselines(self, s: S, columns: Mapping[str, Value]) -> Mapping[str, S]:
        """Baselines that depend on a trial's results, for a trial that `baselines` gave none."""
        return {}

    def pages(
        self, predictor: Predictor, data: Dataset, title: str, report: ProgressCallback
    ) -> Mapping[str, bytes]:
        """Render web pages that show one model on the data, by file name."""
        return {}

    def compare(self, results: Results) -> Mapping[str, Panel]:
        """Make panels that compare the trials of a whole run."""
        return {}

    def export(
        self, s: S, predictor: Predictor, origin: Origin, library: str
    ) -> Mapping[str, bytes]:
        """Convert a model to the files that another library loads, by file name."""
        raise UsageError(f"A {self.name} model has no form that another library loads.")

    def adopt(self, place: Path) -> ImportedModel | None:
        """Import the model that another library saved at `place`, if this study can read it."""
        return None


AnyStudy = Study[Any, Any]
