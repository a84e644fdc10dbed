"""Choose on validation rows, blend, and refit: written once for the studies of networks."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from sae_jax.engine.tasks import ABSENT, NoConfig, Task, host_stage
from sae_jax.ops.batches import Report
from sae_jax.optimize.minibatch import Budget
from sae_jax.optimize.process import Fit, History, Status
from sae_jax.studies.holdout import TrainingData
from sae_jax.studies.predictor import Predictor


class Choices(NamedTuple):
    """What validation rows decided, and how well that did on them."""

    score: float | None
    rows: int
    history: History = {}
    epoch: float | None = None
    shares: Mapping[str, float] = {}
    """Of the blended models, by their fields in the weights."""
    merit: float = -np.inf
    """The validation score by which a network's epochs are chosen, in the same units."""
    doubt: float = 0.0
    """How much more merit a network needs to replace this model."""

    @property
    def bar(self) -> float:
        return self.merit + self.doubt

    def with_network[M](self, fit: Fit[M] | None) -> Choices:
        if fit is None:
            return self
        return self._replace(
            history=fit.history, epoch=None if fit.epoch is None else float(fit.epoch)
        )


class Fitted[W, D](NamedTuple):
    weights: W
    status: Status
    choices: Choices
    columns: dict[str, object]
    """Cells of results.csv that describe `weights`."""
    details: D
    """The study's own, from the fit that had validation rows."""
    is_fallback: bool = False
    """Whether this is the linear method, in the place of a network that did not beat it."""

    def beats(self, plain: Fitted[W, D] | None) -> bool:
        return plain is None or (not self.status and self.choices.merit > plain.choices.bar)


class Guide(NamedTuple):
    """What a fit can go by."""

    earlier: Task[object]
    """The fit on fewer rows, if this one is on all of them."""
    budget: Task[Budget]


def choose_and_refit[W, D](
    fit: Callable[[TrainingData, Guide], Task[Fitted[W, D]]],
    first: TrainingData,
    together: TrainingData | None,
    plain: Task[Fitted[W, D]] | None,
) -> Task[Fitted[W, D]]:
    """`fit` on the rows to choose by and, on small data, again on all of them.

    With `plain`, a network trains only while it may beat that, and is the result only if it does.
    """

    def fit_after(earlier: Task[object], part: TrainingData) -> Task[Fitted[W, D]]:
        return fit(part, Guide(earlier, budget(NoConfig(), earlier, plain or ABSENT)))

    chosen = fit_after(ABSENT, first)
    if together is not None:
        chosen = refitted(NoConfig(), chosen, fit_after(chosen, together))
    return chosen if plain is None else winner(NoConfig(), chosen, plain)


@host_stage
def refitted[W, D](
    _: NoConfig, __: Report, chosen: Fitted[W, D], final: Fitted[W, D]
) -> Fitted[W, D]:
    weights = final.weights._replace(**chosen.choices.shares)  # type: ignore[attr-defined]
    status = Status.first_fault(chosen.status, final.status)
    return chosen._replace(weights=weights, status=status, columns=final.columns)


@host_stage
def budget[W, D](
    _: NoConfig, __: Report, earlier: Fitted[W, D] | None, plain: Fitted[W, D] | None
) -> Budget:
    """A first fit has to keep up with `plain`. A second one trains as long as the first chose."""
    share, bar = 1.0, plain.choices.bar if plain and not earlier else -np.inf
    if earlier and not earlier.beats(plain):
        share = 0.0
    elif earlier and earlier.choices.epoch is not None:
        share = earlier.choices.epoch / float(earlier.choices.history["epoch"][-1])
    return Budget(np.float32(share), np.float32(bar))


@host_stage
def winner[W, D](
    _: NoConfig, __: Report, network: Fitted[W, D], plain: Fitted[W, D]
) -> Fitted[W, D]:
    return network if network.beats(plain) else plain._replace(is_fallback=True)


def choose_blend(
    predictor: Predictor,
    x: np.ndarray,
    given: Mapping[str, float | None],
    loss: Callable[[np.ndarray], np.ndarray],
    score: Callable[[np.ndarray], float | None],
) -> Choices:
    """Each blended model's share where `given` has none, by each validation row's `loss`."""
    outputs = predictor.head(predictor.features(x, 0))
    shares = {name: share or 0.0 for name, share in given.items()}
    for name, other in predictor.blended(x).items():
        if given[name] is None:
            shares[name] = _choose_share(outputs, other, loss)
        outputs = outputs + shares[name] * (other - outputs)
    merit = -float(loss(outputs).mean()) if len(x) else -np.inf
    return Choices(score(outputs), len(x), shares=shares, merit=merit)


def _choose_share(
    own: np.ndarray, other: np.ndarray, loss: Callable[[np.ndarray], np.ndarray]
) -> float:
    """The share of `other` in a mix of two models' outputs on the validation rows.

    It is the mean of all shares, weighted by their likelihood, so that a few rows move it only
    a little from a half.
    """
    if len(own) < 2 or not np.isfinite(own).all():
        return 0.5
    shares = np.linspace(0, 1, 21)
    losses = np.array([loss(own + share * (other - own)) for share in shares], float)
    best = losses[losses.mean(axis=1).argmin()]
    errors = (losses - best).std(axis=1) / len(best) ** 0.5
    excess = (losses - best).mean(axis=1) / np.maximum(errors, 1e-300)
    weights = np.exp(-0.5 * np.minimum(excess, 30) ** 2)
    return round(float(shares @ weights / weights.sum()), 2)


def choose_penalty[M](
    penalties: Sequence[float],
    paths: Sequence[Callable[[float], M]],
    loss: Callable[[list[M]], float],
    report: Report,
    patience: int,
) -> tuple[float, float]:
    """The penalty with the least held-out loss, and that loss. `paths` has one model a fold.

    It goes from the strongest down, and stops once `patience` in a row have done no better.
    """
    losses: list[float] = []
    for penalty in penalties:
        report(len(losses) / len(penalties))
        losses.append(float(np.nan_to_num(loss([path(penalty) for path in paths]), nan=np.inf)))
        if len(losses) - 1 - np.argmin(losses) >= patience:
            break
    return penalties[int(np.argmin(losses))], min(losses)


def choose_sharpness(logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """The factor that makes held-out logits into the best probabilities, and each row's loss then.

    A prior keeps it near 1 where the rows are few, or all right.
    """
    logs = np.linspace(-2, 2, 41)
    losses = np.array([cross_entropy(np.exp(log) * logits, labels) for log in logs])
    best = np.argmin(np.nan_to_num(losses.sum(axis=1), nan=np.inf) + logs**2 / (2 * 0.5**2))
    return float(np.exp(logs[best])), losses[best]


def cross_entropy(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of each row."""
    return -log_softmax(logits, axis=1)[np.arange(len(y)), y]
