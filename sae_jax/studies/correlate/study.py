"""The `correlate` study: codes of several views that agree, scored on held-out rows."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import jax
import numpy as np

from sae_jax.data import Dataset, Schema, Source, TableSchema, load_paired
from sae_jax.errors import UsageError, flag
from sae_jax.models import canonical, networks
from sae_jax.models.encoders import Network
from sae_jax.ops.batches import in_batches
from sae_jax.ops.correlation import mean_correlations, pair_correlations
from sae_jax.optimize.process import recorded
from sae_jax.reporting import panels
from sae_jax.reporting.metrics import TotalCorrelation
from sae_jax.reporting.results import Results
from sae_jax.settings import not_none
from sae_jax.storage.trees import Tree, named
from sae_jax.studies import holdout, training, views
from sae_jax.studies.correlate import plan, significance, tables
from sae_jax.studies.correlate.plan import Correlator, Trained, Weights
from sae_jax.studies.correlate.settings import CLOSED_FORM, LINEAR, PRESETS, CorrelateSettings
from sae_jax.studies.correlate.significance import LEVEL
from sae_jax.studies.correlate.stages import Encoder
from sae_jax.studies.fallback import NetworkStudy, resolve_fallback, with_verdict
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import EvaluatedFold, Evaluation, HeldOutResults, Outcome

_RIDGE, _FEW_OUTPUTS = 1e-4, 16
_MATCHED_ROWS = 4096


def _quick_recipe(s: CorrelateSettings, rows: int, data: Dataset) -> CorrelateSettings:
    """Deep, narrow layers take large steps, and decay keeps those from overfitting."""
    outputs = s.outputs or not_none(s.components)
    batch = max(250, (10 if rows > 5000 else 5) * outputs)
    is_table = isinstance(data.schemas[0], TableSchema)
    if len(data.schemas) > 2 and outputs <= _FEW_OUTPUTS:  # Each view learns from several others.
        epochs = training.epochs_for(rows, s.batch_size or batch, steps=200, least=4)
        s = s.fill(layers=(64,) * 3, epochs=epochs, learning_rate=0.025, weight_decay=0.2)
    s = s.fill(layers=(max(192, 2 * outputs),) * 4, activation="silu", batch_size=batch)
    epochs = training.epochs_for(rows, not_none(s.batch_size), steps=400, least=4)
    return s.fill(epochs=epochs, learning_rate=0.012, weight_decay=0.1, centre=not is_table)


def _resolve(s: CorrelateSettings, data: Dataset) -> CorrelateSettings:
    s, fold = (
        resolve_fallback(s, data).fill(method="sparse" if s.keep else "dcca"),
        holdout.smallest(data),
    )
    if s.keep and s.method != "sparse":
        raise UsageError(f"{flag('keep')} needs {flag('method')}=sparse.")
    if s.ridge is not None and s.method in ("pls", "sparse"):
        raise UsageError(f"{s.named('method')} takes no {flag('ridge')}. Omit it.")
    if s.method == "kcca" and len(data.schemas) > 2:
        raise UsageError(f"{s.named('method')} takes two views. Use {flag('method')}=dcca.")
    rows, widths = len(holdout.whole_part(s, fold).train), views.widths_of(fold.schemas)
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
    if (s.method, s.solver, s.layers2) == (
        "dcca",
        "minibatch",
        None,
    ) and not training.has_own_network(s):
        s = _quick_recipe(s, rows, data)
    width = training.default_width(max(widths))
    s = s.fill(layers=(width, width), activation="relu", dropout=0.0, outputs=components)
    outputs, full_batch = not_none(s.outputs), s.solver == "lbfgs"
    s = s.fill(
        layers2=s.layers,
        warp=0.45 * views.are_halves(data.schemas),
        batch_size=max(250, 5 * outputs),
    )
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
    # All folds take batches of one size, which none of them may have to fill with repeats.
    s = training.with_usual_training(s if full_batch else s.replace(batch_size=min(batch, rows)))
    return s.fill(epochs=100 if full_batch else training.epochs_for(rows, batch, 1000, 10))


def _squared_errors(model: tuple[Network, Encoder], x: jax.Array) -> jax.Array:
    network, encoder = model
    codes = network.outputs(not_none(encoder.network), x)
    return ((networks.forward(not_none(encoder.decoder), network.activation, codes) - x) ** 2).mean(
        axis=1
    )


def _reconstruction(s: CorrelateSettings, result: Trained, data: Dataset) -> float:
    both, weights = plan.networks_of(s, data.schemas), result.weights
    errors = [
        in_batches(
            _squared_errors,
            (not_none(both[i]), weights.views[i]),
            x,
            prepare=weights.scalings[i].rows,
        )
        for i, x in enumerate(data.test.arrays)
    ]
    return float(np.mean(errors))


def _finding(s: CorrelateSettings, p_values: np.ndarray) -> str:
    start = f"The correlation is out of {s.components}, the number of components."
    if np.isnan(p_values).all():
        return start
    count = int(np.sum(p_values < LEVEL))
    return (
        f"{start} Of these, {count or 'none'} {'are' if count > 1 else 'is'} significant at the 5% "
        f"level: the least p-value, corrected for their number, is {p_values.min():.2g}."
    )


class Correlate(NetworkStudy[CorrelateSettings, Weights, np.ndarray]):
    name = "correlate"
    settings = CorrelateSettings
    presets = PRESETS
    metric = TotalCorrelation()
    baseline_name = "linear CCA"
    sizes = ("layers", "landmarks", "batch_size", "train_size")
    task = ("train_size", "components")
    paired, encodes_each_view, predicts = True, True, False
    resolve, plan = staticmethod(_resolve), staticmethod(plan.plan)

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        return load_paired(source, test_folds=test_folds, has_target=False)

    def restore(self, s: CorrelateSettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        return Correlator(plan.networks_of(s, schemas), named(Weights, weights))

    def score(self, predictor: Predictor, result: Trained, data: Dataset) -> Evaluation:
        scores = cast(Correlator, predictor).scores(data.test)
        return Evaluation(result.choices.score, scores, data.test.present)

    def aligned(
        self, final: Predictor, parts: list[EvaluatedFold[Trained]], data: Dataset
    ) -> list[EvaluatedFold[Trained]]:
        """A fold finds its components in any order, and with any sign."""
        reference = np.zeros((len(data.train.samples.groups), *parts[0].scored.outputs.shape[1:]))
        reference[data.train.numbers], found = cast(Correlator, final).scores(data.train), []
        for part in parts:
            seen = part.data.train[:_MATCHED_ROWS]
            own = cast(Correlator, part.predictor).scores(seen)
            order, correlations = canonical.matching(reference[seen.numbers], own)
            outputs = part.scored.outputs[..., order] * np.where(correlations < 0, -1, 1).astype(
                "f4"
            )
            found.append(part._replace(scored=part.scored._replace(outputs=outputs)))
        return found

    def describe(
        self,
        s: CorrelateSettings,
        result: Trained,
        data: Dataset,
        held_out: HeldOutResults[Trained],
    ) -> Outcome:
        model = Correlator(plan.networks_of(s, data.schemas), result.weights)
        scores, present, names = held_out.outputs, held_out.truth, tables.view_names(data)
        rows = held_out.joined(lambda _, fold: fold.test.numbers)
        spectra = {"validation": result.details, "test": mean_correlations(scores, present)}
        p_values, cautions, drifts = significance.p_values_of(s, model, data, held_out)
        columns = {
            "out_of": s.components,
            "significant_components": np.nan if np.isnan(p_values[0]) else np.sum(p_values < LEVEL),
            **result.columns,
        }
        if s.method == "correlated_ae":
            kept = (part for part in held_out.parts if not part.result.is_fallback)
            errors = [_reconstruction(s, part.result, part.data) for part in kept]
            columns["reconstruction"] = float(np.mean(errors or np.nan))
        numbers = np.arange(1, not_none(s.components) + 1)
        tests = {"component": numbers, "correlation": spectra["test"], "p_value": p_values}
        if len(names) > 2:
            pairs = zip(
                itertools.combinations(names, 2), pair_correlations(scores, present), strict=True
            )
            tests |= {f"{a} and {b}": own for (a, b), own in pairs}
        typical = np.sum(scores * present[..., None], axis=1) / present.sum(axis=1)[:, None]
        effects, explained, leading = tables.sheet_effects(data, rows, typical)
        chosen = result.columns.get("chosen_keep", result.columns["chosen_ridge"])
        penalty = cast(float, chosen) if s.method in LINEAR else None
        series = {name: (numbers, values) for name, values in spectra.items()}
        shown = {
            "components": panels.table("Held-out components", tests),
            **({"sheet_effects": effects} if effects else {}),
            "loadings": tables.loadings(model, data, penalty),
            "scores": tables.scores_table(data, held_out.ids, scores, present),
            "spectrum": panels.curves("Correlation spectrum", "component", "correlation", series),
            **dict(tables.sample_plots(data, rows, scores, present, data.label or leading)),
            **training.learning_curves(result.choices.history, "correlation"),
        }
        history = {**recorded(result.choices.history), "spectrum": spectra}
        features = {
            f"features{view + 1 if view else ''}": np.where(present[:, view, None], own, np.nan)
            for view, own in enumerate(scores.swapaxes(0, 1))
        }
        findings = [*cautions, _finding(s, p_values), *explained]
        return with_verdict(
            Outcome(columns, history, features, shown, findings, not drifts), s, held_out, result
        )

    def compare(self, results: Results) -> Mapping[str, panels.Panel]:
        traded = [s for s in results.settings if s.mean("reconstruction") is not None]
        if "correlation_weight" not in results.scanned or len(traded) < 2:
            return {}
        traded.sort(key=lambda setting: float(str(setting.values["correlation_weight"])))
        x, y = (
            np.array([s.mean(name) for s in traded]) for name in (results.test, "reconstruction")
        )
        title = "Reconstruction against correlation"
        return {
            "trade_off": panels.curves(title, "test correlation", "squared error", {"test": (x, y)})
        }


STUDY = Correlate()
