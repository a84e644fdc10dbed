"""What the studies of networks share: a network is the model only if it beats the linear method."""

import math
from collections.abc import Mapping
from typing import Protocol

from sae_jax.data import Dataset, ImageSchema
from sae_jax.errors import UsageError, flag
from sae_jax.settings.spec import declared
from sae_jax.studies import holdout
from sae_jax.studies.network_settings import NetworkSettings
from sae_jax.studies.selection import Fitted
from sae_jax.studies.study import HeldOutResults, Outcome, Study


def _is_small_and_wide(s: NetworkSettings, data: Dataset) -> bool:
    """A line then fits any targets, and too few rows validate to show that a curve does better."""
    rows, schemas = len(holdout.whole_part(s, holdout.smallest(data)).train), data.schemas
    tables = (math.prod(view.shape) for view in schemas if not isinstance(view, ImageSchema))
    is_small = len(data.validation) < holdout.FEW_VALIDATION_ROWS
    return is_small and max(tables, default=0) > rows


def resolve_fallback[S: NetworkSettings](s: S, data: Dataset) -> S:
    """Whoever gives a setting of the model has asked for that model."""
    specs = declared(type(s))
    given = {name for name, spec in specs.items() if getattr(s, name) != spec.default}
    is_open = given <= {*s.task_names(), "fallback"} and s.fallback is not False
    if is_open and _is_small_and_wide(s, data):
        return s.replace(method=s.plain_method, fallback=True)
    can_judge = bool(data.folds) or len(data.validation) > 1
    if s.fallback and not can_judge and s.method != s.plain_method:
        raise UsageError(f"{flag('fallback')} needs validation rows, and there are none.")
    return s.fill(fallback=is_open and can_judge)


def rival_of[S: NetworkSettings](s: S) -> S | None:
    """The settings of the model that these have to beat."""
    return s.as_plain() if s.fallback and s.method != s.plain_method else None


def with_verdict[W, D](
    own: Outcome, s: NetworkSettings, held_out: HeldOutResults[Fitted[W, D]], result: Fitted[W, D]
) -> Outcome:
    """Says which method became the model, and why. `s` has that method."""
    if not s.fallback:
        return own
    finding = f"The model is {s.named('method')}, "
    if s.method != s.plain_method:
        finding += f"which beat {s.plain_method} on validation rows."
    elif result.is_fallback:
        finding += "since a network did not beat it on validation rows."
    else:
        finding += "and no network was tried. Name a method to try one."
    wins, folds = sum(not part.result.is_fallback for part in held_out.parts), len(held_out.parts)
    if folds > 1 and (result.is_fallback or s.method != s.plain_method):
        finding += f" Each test fold chose for itself, and the network won in {wins} of {folds}."
    columns = {"chosen_method": s.method, **own.columns}
    return own._replace(columns=columns, findings=[*own.findings, finding])


class NetworkStudy[S: NetworkSettings, W, D](Study[S, Fitted[W, D]], Protocol):
    baseline_name: str
    adjusts: bool = True

    def baselines(self, given: S, resolved: S) -> Mapping[str, S]:
        return {self.baseline_name: resolved.as_plain()}

    def settled(self, s: S, result: Fitted[W, D]) -> S:
        return s.replace(method=s.plain_method) if result.is_fallback else s
