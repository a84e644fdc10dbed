"""The `map` study: predict the second view from the first, with few pairs."""

from collections.abc import Collection, Sequence

import numpy as np

from sae_jax.data import Dataset, ImageSchema, Schema, Source, TableSchema, load_paired
from sae_jax.errors import UsageError, flag
from sae_jax.ops.scaling import Scaling
from sae_jax.optimize.process import recorded
from sae_jax.reporting import panels
from sae_jax.reporting.metrics import SquaredError
from sae_jax.settings import not_none
from sae_jax.storage.trees import Tree, named
from sae_jax.studies import holdout, pretraining, selection, training, views
from sae_jax.studies.map import plan
from sae_jax.studies.map.mapping import MapPredictor, MapResult, MapWeights, error_unit, truth_of
from sae_jax.studies.map.settings import CLOSED_FORM, CORRELATED, PRESETS, MapSettings
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import Evaluation, HeldOutResults, Outcome

_SHOWN_EXAMPLES, _SHOWN_COLUMNS, _SHOWN_POINTS = 16, 4, 400
_MANY_PAIRS = 20_000
_DOMINANT_ERROR_SHARE = 0.8
_SAMPLED_IMAGES, _INK_SHARE = 100, 0.75


def _is_ink(data: Dataset) -> bool:
    """Whether most of the target's pixels lie at an end of their range, as in handwriting."""
    sample = data.train.y[:_SAMPLED_IMAGES]
    pixels = holdout.scaling_of(sample, data.schemas[1]).rows(sample)
    return bool(np.mean(np.abs(pixels - 0.5) > 0.45) > _INK_SHARE)


def _with_tuned_mlp(s: MapSettings, pairs: int) -> MapSettings:
    """Fill in deep, narrow layers and a high rate. These lose on few pairs, and on photographs."""
    s = s.fill(layers=(192,) * 3, activation="silu", batch_size=256)
    epochs = training.epochs_for(pairs, not_none(s.batch_size), steps=1100, least=6)
    return s.fill(epochs=epochs, learning_rate=0.013, weight_decay=0.12, centre=True)


def _resolve(s: MapSettings, data: Dataset) -> MapSettings:
    s = selection.resolve_fallback(s, data).fill(method="mlp")
    rows = len(holdout.smallest_training_split(s, data))
    holdout.check_limit("labelled", s.labelled, rows, "training pairs")
    if s.labelled_halves and views.are_halves(data.schemas) and s.labelled_halves < rows:
        s = s.fill(labelled=s.labelled_halves)
    pairs = s.labelled or rows
    s = s if holdout.is_small(data) else s.fill(labelled=rows)
    if s.method != "mlp":
        training.refuse_encoder(s, "mlp")
    if s.method in CLOSED_FORM:
        return s
    images = [isinstance(schema, ImageSchema) for schema in data.schemas]
    if s.loss == "cross_entropy" and not images[1]:
        raise UsageError(
            f"{s.named('loss')} needs a second view of images. Use {flag('loss')}=squared."
        )
    is_ink = images[1] and _is_ink(data)
    s = s.fill(loss="cross_entropy" if is_ink else "squared")
    if s.method == "mlp" and not any(images):
        s = s.fill(activation="silu")
    has_many_drawings = is_ink and images[0] and pairs > _MANY_PAIRS
    if s.method == "mlp" and has_many_drawings and not training.has_custom_network(s):
        s = _with_tuned_mlp(s, pairs)
    if any(images) or holdout.is_small(data) or not len(data.validation):
        s = s.fill(dropout=0.0)
    width = training.default_width(max(views.view_widths(data.schemas)))
    code = max(1, min(100, pairs // 10)) if s.method in CORRELATED else width
    s = s.fill(
        layers=(width, width) if s.method == "mlp" else (code,),
        batch_size=128 if pairs > 5000 else 32,
        linear=0.0 if any(images) else None,
    )
    # A table's targets are noisy, and a long run would still be at its full rate when it overfits.
    steps, least = (3000, 40) if any(images) else (2000, 12)
    s = s.fill(epochs=training.epochs_for(pairs, not_none(s.batch_size), steps, least))
    # Few pairs want strong warps, and many want faint ones. They blur a photograph's fine detail.
    strength = (1.2 if is_ink else 0.6) * (1000 / max(pairs, 1000)) ** 0.3
    s = s.fill(warp=round(strength, 2) * views.are_halves(data.schemas))
    if s.method in CORRELATED:
        seen, code = rows if s.correlate_all_pairs else pairs, not_none(s.layers)[-1]
        views.check_correlation_batch("correlation_batch", s.correlation_batch, seen, code)
    return pretraining.resolve_pretraining(s, rows)


def _in_columns(values: np.ndarray, own: Schema, wanted: Schema) -> np.ndarray:
    """Put a fold's columns in the `wanted` order, with 0 for a rare category that it lacks."""
    if not isinstance(own, TableSchema) or not isinstance(wanted, TableSchema):
        return values
    places = {name: place for place, name in enumerate(own.names)}
    return np.pad(values, ((0, 0), (0, 1)))[:, [places.get(name, -1) for name in wanted.names]]


def _scatter(
    schema: TableSchema, scaling: Scaling, truth: np.ndarray, guess: np.ndarray
) -> panels.Panel:
    step, title = -(-len(truth) // _SHOWN_POINTS), "Predictions"
    x, y = truth[::step], guess[::step]
    if len(schema.names) > 1:
        x, y, title = scaling.rows(x), scaling.rows(y), "Predictions, standardised"
    series = {name: (x[:, c], y[:, c]) for c, name in enumerate(schema.names[:_SHOWN_COLUMNS])}
    return panels.curves(title, "truth", "prediction", series, dots=True)


def r_squared(truth: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Return the R squared of each column, or NaN for one that does not vary."""
    errors = np.mean((truth - guess) ** 2, axis=0, dtype=float)
    variances = truth.var(axis=0, dtype=float)
    return 1 - errors / np.where(variances > 0, variances, np.nan)


def mean_r_squared(r2: np.ndarray) -> float:
    return float(np.nanmean(r2)) if np.isfinite(r2).any() else np.nan


def _by_target(names: list[str], truth: np.ndarray, guess: np.ndarray) -> Outcome:
    """Break the error down by target column."""
    errors, r2 = np.mean((truth - guess) ** 2, axis=0, dtype=float), r_squared(truth, guess)
    shares, mean = errors / (errors.sum() or 1), mean_r_squared(r2)
    order = np.argsort(-shares, kind="stable")
    columns = {"target": np.array(names), "r2": r2, "mse": errors, "share_of_mse": shares}
    table = panels.table("Targets", {name: cells[order] for name, cells in columns.items()})
    finding = f"The {'mean ' * (len(names) > 1)}R squared is {mean:.3f}."
    if len(names) > 3 and (share := shares[order[:2]].sum()) > _DOMINANT_ERROR_SHARE:
        first, second = (names[j] for j in order[:2])
        finding += f" {first} and {second} make up {share:.1%} of the MSE; see targets.csv."
    return Outcome({"test_r2": mean}, {}, {}, {"targets": table}, [finding])


def _pictures(weights: MapWeights, scored: Evaluation, data: Dataset) -> panels.Panel:
    """Show predicted and true images, each beside its input if their heights match."""
    x, y = (view[:_SHOWN_EXAMPLES] for view in data.test.arrays)
    first, second = weights.scalings
    guess = scored.outputs[: len(y)] * (255 if y.dtype == np.uint8 else 1)
    rows = {
        "prediction": second.rows(guess).reshape(y.shape),
        "truth": second.rows(y).reshape(y.shape),
    }
    if x.ndim == 4 and x.shape[1::2] == y.shape[1::2]:
        given = first.rows(x).reshape(x.shape)
        rows = {"input": np.full_like(rows["truth"], 0.5)} | rows
        rows = {name: np.concatenate([given, row], axis=2) for name, row in rows.items()}
    return panels.tiles("Predictions", np.concatenate([*rows.values()]), rows=[*rows], compare=True)


class Map(selection.NetworkStudy[MapSettings, MapWeights, None]):
    name = "map"
    settings = MapSettings
    presets = PRESETS
    metric = SquaredError()
    baseline_name = "ridge"
    sizes = ("layers", "landmarks", "batch_size", "train_size")
    task = ("train_size", "labelled")
    resolve, fit_task = staticmethod(_resolve), staticmethod(plan.fit_task)

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        return load_paired(source, test_folds=test_folds)

    def restore(self, s: MapSettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        return MapPredictor(
            plan.regressor_config(s, schemas), named(MapWeights, weights), schemas[1]
        )

    def score(self, predictor: Predictor, result: MapResult, data: Dataset) -> Evaluation:
        outputs = predictor.outputs(data.test.x)
        return Evaluation(result.choices.score, outputs, truth_of(data.test.y))

    def describe(
        self, s: MapSettings, result: MapResult, data: Dataset, held_out: HeldOutResults[MapResult]
    ) -> Outcome:
        target, weights = data.schemas[1], result.weights
        guess = held_out.joined(lambda e, fold: _in_columns(e.outputs, fold.schemas[1], target))
        if isinstance(target, TableSchema):
            truth = held_out.joined(lambda e, fold: _in_columns(e.truth, fold.schemas[1], target))
            comparison = _scatter(target, weights.scalings[1], truth, guess)
            by_target = _by_target(target.names, truth, guess)
        else:
            by_target = Outcome({}, {}, {}, {})
            comparison = _pictures(weights, *held_out.parts[0][:2])
        history, unit = result.choices.history, error_unit(weights.scalings[1], target)
        shown = {**by_target.panels, "predictions": comparison}
        shown |= training.learning_curves(history, "MSE", -unit)
        findings = [*by_target.findings]
        if s.correlate_all_pairs and s.method in CORRELATED:
            findings.append(
                "The correlation stage saw every training pair, not only the labelled ones."
            )
        columns = {
            **by_target.columns,
            "best_epoch": result.choices.epoch,
            **result.columns,
            "validation_pairs": result.choices.rows,
            "linear_share": 1.0 if s.method == "ridge" else weights.linear_share,
            "kernel_share": weights.blend,
        }
        outcome = Outcome(columns, recorded(history), {"predictions": guess}, shown, findings)
        return selection.with_chosen_method(outcome, s, held_out, result)


STUDY = Map()
