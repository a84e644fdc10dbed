"""The `correlate` study: codes of several views that agree, scored on held-out rows."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import numpy as np

from sae_jax.data import Dataset, Schema, Source, TableSchema, load_paired
from sae_jax.errors import UsageError, flag
from sae_jax.models import canonical
from sae_jax.models.dcca import mean_correlations, pair_correlations
from sae_jax.optimize.process import recorded
from sae_jax.reporting import panels
from sae_jax.reporting.metrics import TotalCorrelation
from sae_jax.reporting.results import Results
from sae_jax.settings import not_none
from sae_jax.storage.trees import Tree, named
from sae_jax.studies import holdout, selection, training, views
from sae_jax.studies.correlate import plan, significance, tables
from sae_jax.studies.correlate.plan import CorrelatePredictor, CorrelateResult, CorrelateWeights
from sae_jax.studies.correlate.settings import CLOSED_FORM, LINEAR, PRESETS, CorrelateSettings
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import EvaluatedFold, Evaluation, HeldOutResults, Outcome

_RIDGE, _FEW_OUTPUTS = 1e-4, 16
_MATCHED_ROWS = 4096


def _with_tuned_dcca(s: CorrelateSettings, rows: int, data: Dataset) -> CorrelateSettings:
    """Fill in deep, narrow layers and a high rate, which weight decay keeps from overfitting."""
    outputs = s.outputs or not_none(s.components)
    batch = s.batch_size or max(250, (10 if rows > 5000 else 5) * outputs)
    if len(data.schemas) > 2 and outputs <= _FEW_OUTPUTS:  # Each view learns from several others.
        epochs = training.epochs_for(rows, batch, steps=200, least=4)
        s = s.fill(layers=(64,) * 3, epochs=epochs, learning_rate=0.025, weight_decay=0.2)
    s = s.fill(layers=(max(192, 2 * outputs),) * 4, activation="silu", batch_size=batch)
    s = s.fill(epochs=training.epochs_for(rows, batch, steps=400, least=4), learning_rate=0.012)
    return s.fill(weight_decay=0.1, centre=not isinstance(data.schemas[0], TableSchema))


def _resolve(s: CorrelateSettings, data: Dataset) -> CorrelateSettings:
    s = training.with_sparse_method(selection.resolve_fallback(s, data), s.keep).fill(method="dcca")
    if s.ridge is not None and s.method in ("pls", "sparse"):
        raise UsageError(f"{s.named('method')} takes no {flag('ridge')}. Omit it.")
    if s.method == "kcca" and len(data.schemas) > 2:
        raise UsageError(f"{s.named('method')} takes two views. Use {flag('method')}=dcca.")
    fold = holdout.smallest_fold(data)
    rows, widths = len(holdout.training_data(s, fold).train), views.view_widths(fold.schemas)
    s = s.fill(components=max(1, min(50, *widths, rows // 20)))
    if (components := not_none(s.components)) > min(*widths, rows - 1):
        raise UsageError(
            f"{s.named('components')} is more than the data allows: the narrowest view has "
            f"{min(widths)} columns, and there are {rows:,} training pairs."
        )
    if s.method == "kcca" and components > s.landmarks:
        raise UsageError(f"{s.named('components')} is more than {s.named('landmarks')}.")
    s = s if s.method in LINEAR else s.fill(ridge=_RIDGE)
    if s.method in CLOSED_FORM:
        training.refuse_encoder(s, "dcca or correlated_ae")
        return s

    full_batch = s.solver == "lbfgs"
    if s.method == "dcca" and not (full_batch or s.layers2 or training.has_custom_network(s)):
        s = _with_tuned_dcca(s, rows, data)
    width = training.default_width(max(widths))
    s = s.fill(layers=(width, width), activation="relu", dropout=0.0, outputs=components)
    outputs, warp = not_none(s.outputs), 0.45 * views.are_halves(data.schemas)
    s = s.fill(layers2=s.layers, warp=warp, batch_size=max(250, 5 * outputs))
    if outputs < components:
        raise UsageError(f"{s.named('components')} is more than {s.named('outputs')}.")
    if full_batch and (s.dropout or s.input_dropout or s.warp or s.encoder != "none"):
        raise UsageError(
            f"L-BFGS needs a fixed cost: dropout, warps and encoders need "
            f"{flag('solver')}=minibatch."
        )
    batch = rows if full_batch else not_none(s.batch_size)
    views.check_correlation_batch("batch_size", batch, rows, outputs)
    if full_batch and (s.centre or s.weight_decay):
        raise UsageError(
            f"{flag('centre')} and {flag('weight_decay')} need {flag('solver')}=minibatch."
        )
    # All folds take batches of one size, and the smallest must not have to fill one with repeats.
    s = training.with_training_defaults(s if full_batch else s.replace(batch_size=min(batch, rows)))
    return s.fill(epochs=100 if full_batch else training.epochs_for(rows, batch, 1000, 10))


def _finding(s: CorrelateSettings, tests: significance.ComponentTests) -> str:
    start = f"The correlation is out of {s.components}, the number of components."
    if (count := tests.significant) is None:
        return start
    return (
        f"{start} Of these, {count or 'none'} {'are' if count > 1 else 'is'} significant at the 5% "
        f"level: the least p-value, corrected for their number, is {tests.p_values.min():.2g}."
    )


class Correlate(selection.NetworkStudy[CorrelateSettings, CorrelateWeights, np.ndarray]):
    name = "correlate"
    settings = CorrelateSettings
    presets = PRESETS
    metric = TotalCorrelation()
    baseline_name = "linear CCA"
    sizes = ("layers", "landmarks", "batch_size", "train_size")
    task = ("train_size", "components")
    encodes_each_view, predicts = True, False
    resolve, fit_task = staticmethod(_resolve), staticmethod(plan.fit_task)

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        return load_paired(source, test_folds=test_folds, has_target=False)

    def restore(self, s: CorrelateSettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        return CorrelatePredictor(plan.networks_of(s, schemas), named(CorrelateWeights, weights))

    def score(self, predictor: Predictor, result: CorrelateResult, data: Dataset) -> Evaluation:
        scores = cast(CorrelatePredictor, predictor).scores(data.test)
        return Evaluation(result.choices.score, scores, data.test.present)

    def aligned(
        self, final: Predictor, parts: list[EvaluatedFold[CorrelateResult]], data: Dataset
    ) -> list[EvaluatedFold[CorrelateResult]]:
        """Give each fold's components the order and the signs of the final model's."""
        reference = np.zeros((len(data.train.samples.groups), *parts[0].scored.outputs.shape[1:]))
        reference[data.train.numbers] = cast(CorrelatePredictor, final).scores(data.train)

        def align(part: EvaluatedFold[CorrelateResult]) -> EvaluatedFold[CorrelateResult]:
            seen = part.data.train[:_MATCHED_ROWS]
            scores = cast(CorrelatePredictor, part.predictor).scores(seen)
            order, correlations = canonical.match_components(reference[seen.numbers], scores)
            signs = np.where(correlations < 0, -1, 1).astype(np.float32)
            outputs = part.scored.outputs[..., order] * signs
            return part._replace(scored=part.scored._replace(outputs=outputs))

        return [*map(align, parts)]

    def describe(
        self,
        s: CorrelateSettings,
        result: CorrelateResult,
        data: Dataset,
        held_out: HeldOutResults[CorrelateResult],
    ) -> Outcome:
        model = CorrelatePredictor(plan.networks_of(s, data.schemas), result.weights)
        scores, present, names = held_out.outputs, held_out.truth, tables.view_names(data)
        rows = held_out.joined(lambda _, fold: fold.test.numbers)
        tests = significance.component_tests(s, model, data, held_out)
        columns: dict[str, object] = {"out_of": s.components}
        columns |= {"significant_components": tests.significant, **result.columns}
        if s.method == "correlated_ae":
            errors = [
                cast(CorrelatePredictor, part.predictor).reconstruction_error(part.data.test)
                for part in held_out.parts
                if not part.result.is_fallback
            ]
            columns["reconstruction"] = float(np.mean(errors or np.nan))

        numbers = np.arange(1, not_none(s.components) + 1)
        spectra = {"validation": result.details, "test": mean_correlations(scores, present)}
        table = {"component": numbers, "correlation": spectra["test"], "p_value": tests.p_values}
        if len(names) > 2:
            pairs = (f"{a} and {b}" for a, b in itertools.combinations(names, 2))
            table |= zip(pairs, pair_correlations(scores, present), strict=True)
        has_view = np.expand_dims(present, -1)
        totals, counts = np.sum(scores * has_view, axis=1), has_view.sum(axis=1)
        mean_scores = totals / counts
        effects, explained, category = tables.sheet_effects(data, rows, mean_scores)
        chosen = result.columns.get("chosen_keep", result.columns["chosen_ridge"])
        penalty = cast(float, chosen) if s.method in LINEAR else None
        series = {name: (numbers, values) for name, values in spectra.items()}
        shown = {
            "components": panels.table("Held-out components", table),
            **({"sheet_effects": effects} if effects else {}),
            "loadings": tables.loadings(model, data, penalty),
            "scores": tables.scores_table(data, held_out.ids, scores, present),
            "spectrum": panels.curves("Correlation spectrum", "component", "correlation", series),
            **dict(tables.sample_plots(data, rows, scores, present, data.label or category)),
            **training.learning_curves(result.choices.history, "correlation"),
        }
        history = {**recorded(result.choices.history), "spectrum": spectra}
        features = {
            f"features{view + 1 if view else ''}": np.where(present[:, view, None], codes, np.nan)
            for view, codes in enumerate(scores.swapaxes(0, 1))
        }
        findings = [*tests.findings, _finding(s, tests), *explained]
        outcome = Outcome(columns, history, features, shown, findings, not tests.groups_drift)
        return selection.with_chosen_method(outcome, s, held_out, result)

    def compare(self, results: Results) -> Mapping[str, panels.Panel]:
        """Draw the trade-off that a scan of `correlation_weight` traces."""
        points = [s for s in results.points if s.mean("reconstruction") is not None]
        if "correlation_weight" not in results.scanned or len(points) < 2:
            return {}
        points.sort(key=lambda setting: float(str(setting.values["correlation_weight"])))
        x, y = (np.array([p.mean(n) for p in points]) for n in (results.test, "reconstruction"))
        title, series = "Reconstruction against correlation", {"test": (x, y)}
        return {"trade_off": panels.curves(title, "test correlation", "squared error", series)}


STUDY = Correlate()
