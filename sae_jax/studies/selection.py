"""Model selection on validation rows, for `classify`, `correlate` and `map`.

A model is tuned on the validation rows and, on small data, refitted on all rows. With `fallback`,
a network is the final model only if it beats the study's linear method.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import log_softmax

from sae_jax.data import Dataset, ImageSchema
from sae_jax.engine.tasks import ABSENT, NoConfig, Task, host_stage
from sae_jax.errors import UsageError, flag
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.optimize.minibatch import TrainingBudget
from sae_jax.optimize.process import Fit, History, Status
from sae_jax.settings.spec import declared_settings
from sae_jax.studies import holdout
from sae_jax.studies.holdout import TrainingData
from sae_jax.studies.network_settings import NetworkSettings, PretrainingSettings
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import HeldOutResults, Outcome, Study


class Choices(NamedTuple):
    """What the validation rows chose, and the model's score on them."""

    score: float | None
    rows: int
    criterion: float = -np.inf
    """The score in the units that early stopping uses. More is better."""
    margin: float = 0.0
    """By how much a network must exceed `criterion` to replace this model."""
    tuned: Mapping[str, float] = {}
    """Values for fields of the weights, such as the shares of blended models."""
    history: History = {}
    epoch: float | None = None


class Fitted[W, D](NamedTuple):
    """The result of a trial of one of these studies."""

    weights: W
    status: Status
    choices: Choices
    columns: dict[str, object]
    """Cells of results.csv that describe `weights`."""
    details: D
    """What else the study reports, from the fit that had validation rows."""
    is_fallback: bool = False
    """Whether this is the linear method, in the place of a network that did not beat it."""

    @property
    def score_to_beat(self) -> float:
        return self.choices.criterion + self.choices.margin

    def beats(self, linear: Fitted[W, D] | None) -> bool:
        return linear is None or (not self.status and self.choices.criterion > linear.score_to_beat)


def fitted[W, D, N, P](
    weights: W,
    choices: Choices,
    columns: dict[str, object],
    details: D,
    network: Fit[N] | None,
    pretrained: Iterable[Fit[P] | None] = (),
) -> Fitted[W, D]:
    """Assemble a result, with the tuned values in its weights and the network's learning curves."""
    if network is not None:
        epoch = None if network.epoch is None else float(network.epoch)
        choices = choices._replace(history=network.history, epoch=epoch)
    status = Status.first_fault(*(fit.status for fit in (*pretrained, network) if fit))
    tuned = weights._replace(**choices.tuned)  # type: ignore[attr-defined]
    return Fitted(tuned, status, choices, columns, details)


class FitInputs(NamedTuple):
    """What a study needs to plan one fit, which either tunes a model or refits it."""

    part: TrainingData
    """The rows to fit."""
    tuning: TrainingData
    """The rows of the tuning fit. A refit can reuse their scaling and pre-training."""
    earlier: Task[object]
    """The tuning fit if this is the refit, and otherwise `ABSENT`."""
    budget: Task[TrainingBudget]
    classes: int


@host_stage
def budget[W, D](
    _: NoConfig, __: ProgressCallback, earlier: Fitted[W, D] | None, linear: Fitted[W, D] | None
) -> TrainingBudget:
    """Stop a tuning fit that cannot catch up with `linear`, and a refit at the chosen epoch."""
    share, to_beat = 1.0, linear.score_to_beat if linear and not earlier else -np.inf
    if earlier and not earlier.beats(linear):
        share = 0.0
    elif earlier and earlier.choices.epoch is not None:
        share = earlier.choices.epoch / float(earlier.choices.history["epoch"][-1])
    return TrainingBudget(np.float32(share), np.float32(to_beat))


@host_stage
def refitted[W, D](
    _: NoConfig, __: ProgressCallback, tuning: Fitted[W, D], refit: Fitted[W, D]
) -> Fitted[W, D]:
    """Join the refit's weights to the choices of the tuning fit."""
    weights = refit.weights._replace(**tuning.choices.tuned)  # type: ignore[attr-defined]
    status = Status.first_fault(tuning.status, refit.status)
    return tuning._replace(weights=weights, status=status, columns=refit.columns)


@host_stage
def winner[W, D](
    _: NoConfig, __: ProgressCallback, network: Fitted[W, D], linear: Fitted[W, D]
) -> Fitted[W, D]:
    return network if network.beats(linear) else linear._replace(is_fallback=True)


class NetworkStudy[S: NetworkSettings, W, D](Study[S, Fitted[W, D]], Protocol):
    """A study whose networks compete with a linear method, which is also its baseline."""

    baseline_name: str
    paired: bool = True
    takes_confounds: bool = True

    def fit_task(self, s: S, inputs: FitInputs) -> Task[Fitted[W, D]]:
        """Plan one fit of the method that `s` names."""

    def plan(self, s: S, data: Dataset) -> Task[Fitted[W, D]]:
        limited = isinstance(s, PretrainingSettings) and s.labelled is not None
        tuning, refit = holdout.tuning_and_refit_data(s, data, limited=limited)
        competes = s.fallback and s.method != s.linear_method
        linear = self.plan(s.as_linear(), data) if competes else None

        def fit(part: TrainingData, earlier: Task[object]) -> Task[Fitted[W, D]]:
            limit = budget(NoConfig(), earlier, linear or ABSENT)
            return self.fit_task(s, FitInputs(part, tuning, earlier, limit, len(data.classes)))

        model = fit(tuning, ABSENT)
        if refit is not None:
            model = refitted(NoConfig(), model, fit(refit, model))
        return model if linear is None else winner(NoConfig(), model, linear)

    def baselines(self, given: S, resolved: S) -> Mapping[str, S]:
        return {self.baseline_name: resolved.as_linear()}

    def final_settings(self, s: S, result: Fitted[W, D]) -> S:
        return s.replace(method=s.linear_method) if result.is_fallback else s


def _is_small_and_wide(s: NetworkSettings, data: Dataset) -> bool:
    """Whether a table has more columns than rows, and few rows validate.

    A linear model then fits any targets, and nothing could show that a network does better.
    """
    rows = len(holdout.smallest_training_split(s, data))
    widths = (math.prod(view.shape) for view in data.schemas if not isinstance(view, ImageSchema))
    return len(data.validation) < holdout.FEW_VALIDATION_ROWS and max(widths, default=0) > rows


def resolve_fallback[S: NetworkSettings](s: S, data: Dataset) -> S:
    """Fill in `fallback`. A user who gives any setting of the model has asked for that model."""
    given = {
        name
        for name, spec in declared_settings(type(s)).items()
        if getattr(s, name) != spec.default
    }
    may_choose = given <= {*s.task_names(), "fallback"} and s.fallback is not False
    if may_choose and _is_small_and_wide(s, data):
        return s.replace(method=s.linear_method, fallback=True)
    can_validate = bool(data.folds) or len(data.validation) > 1
    if s.fallback and not can_validate and s.method != s.linear_method:
        raise UsageError(f"{flag('fallback')} needs validation rows, and there are none.")
    return s.fill(fallback=may_choose and can_validate)


def with_chosen_method[W, D](
    outcome: Outcome,
    s: NetworkSettings,
    held_out: HeldOutResults[Fitted[W, D]],
    result: Fitted[W, D],
) -> Outcome:
    """Add which method became the model, and why. `s.method` is that method."""
    if not s.fallback:
        return outcome
    finding = f"The model is {s.named('method')}, "
    if s.method != s.linear_method:
        finding += f"which beat {s.linear_method} on validation rows."
    elif result.is_fallback:
        finding += "since a network did not beat it on validation rows."
    else:
        finding += "and no network was tried. Name a method to try one."
    wins, folds = sum(not part.result.is_fallback for part in held_out.parts), len(held_out.parts)
    if folds > 1 and (result.is_fallback or s.method != s.linear_method):
        finding += f" Each test fold chose for itself, and the network won in {wins} of {folds}."
    columns = {"chosen_method": s.method, **outcome.columns}
    return outcome._replace(columns=columns, findings=[*outcome.findings, finding])


def choose_blend(
    predictor: Predictor,
    x: np.ndarray,
    given: Mapping[str, float | None],
    loss: Callable[[np.ndarray], np.ndarray],
    score: Callable[[np.ndarray], float | None],
) -> Choices:
    """Choose each blended model's share, unless it is `given`, by each validation row's `loss`."""
    outputs = predictor.head(predictor.features(x, 0))
    shares = {name: share or 0.0 for name, share in given.items()}
    for name, other in predictor.blended(x).items():
        if given[name] is None:
            shares[name] = _choose_share(outputs, other, loss)
        outputs = outputs + shares[name] * (other - outputs)
    criterion = -float(loss(outputs).mean()) if len(x) else -np.inf
    return Choices(score(outputs), len(x), criterion, tuned=shares)


def _choose_share(
    outputs: np.ndarray, other: np.ndarray, loss: Callable[[np.ndarray], np.ndarray]
) -> float:
    """Return the share of `other` in a mix of two models' outputs.

    It is the mean of all shares, weighted by their likelihood, so that a few rows move it only
    a little from a half.
    """
    if len(outputs) < 2 or not np.isfinite(outputs).all():
        return 0.5
    shares = np.linspace(0, 1, 21)
    losses = np.array([loss(outputs + share * (other - outputs)) for share in shares], float)
    excess = losses - losses[losses.mean(axis=1).argmin()]
    z = excess.mean(axis=1) / np.maximum(excess.std(axis=1) / len(outputs) ** 0.5, 1e-300)
    weights = np.exp(-0.5 * np.minimum(z, 30) ** 2)
    return round(float(shares @ weights / weights.sum()), 2)


def choose_penalty[M](
    penalties: Sequence[float],
    paths: Sequence[Callable[[float], M]],
    loss: Callable[[list[M]], float],
    report: ProgressCallback,
    patience: float = np.inf,
) -> tuple[float, float]:
    """Return the penalty with the least held-out loss, and that loss.

    Each of `paths` gives one fold's model at a penalty. The search goes through `penalties` in
    order, and stops once `patience` in a row have done no better.
    """
    losses: list[float] = []
    for penalty in penalties:
        report(len(losses) / len(penalties))
        losses.append(float(np.nan_to_num(loss([path(penalty) for path in paths]), nan=np.inf)))
        if len(losses) - 1 - np.argmin(losses) >= patience:
            break
    return penalties[int(np.argmin(losses))], min(losses)


def choose_sharpness(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the inverse temperature that calibrates held-out logits, and each row's loss at it.

    A log-normal prior keeps it near 1 if the rows are few, or are all classified correctly.
    """
    logs = np.linspace(-2, 2, 41)
    losses = np.array([cross_entropy(np.exp(log) * logits, labels) for log in logs])
    best = np.argmin(np.nan_to_num(losses.sum(axis=1), nan=np.inf) + logs**2 / (2 * 0.5**2))
    return float(np.exp(logs[best])), losses[best]


def cross_entropy(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return each row's loss."""
    return -log_softmax(logits, axis=1)[np.arange(len(y)), y]
