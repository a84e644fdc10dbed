"""The `correlate` study: codes of two views that agree, scored on held-out pairs."""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from sae_jax.data import Dataset, Schema, Source, TableSchema, load_paired
from sae_jax.errors import UsageError, flag
from sae_jax.models import networks
from sae_jax.models.encoders import Network
from sae_jax.ops.batches import in_batches
from sae_jax.ops.correlation import column_correlations
from sae_jax.ops.inference import correlation_p_values
from sae_jax.optimize.process import recorded
from sae_jax.reporting import exhibits
from sae_jax.reporting.metrics import TotalCorrelation
from sae_jax.reporting.results import Results
from sae_jax.settings import known
from sae_jax.storage.trees import Tree, named
from sae_jax.studies import holdout, training, views
from sae_jax.studies.correlate import plan
from sae_jax.studies.correlate.plan import Correlator, Trained, Weights
from sae_jax.studies.correlate.settings import PRESETS, CorrelateSettings
from sae_jax.studies.correlate.stages import Encoder
from sae_jax.studies.fallback import NetworkStudy, resolve_fallback, with_verdict
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import HeldOut, Outcome, Scored

_RIDGE = 1e-4
_SHOWN_COMPONENTS, _SHOWN_POINTS, _LOADING_ROWS = 3, 400, 10_000
_LEVEL = 0.05


def _quick_recipe(s: CorrelateSettings, rows: int, *, is_table: bool) -> CorrelateSettings:
    """Deep, narrow layers take large steps, and decay keeps those from overfitting."""
    outputs = s.outputs or known(s.components)
    batch = max(250, (10 if rows > 5000 else 5) * outputs)
    s = s.fill(layers=(max(192, 2 * outputs),) * 4, activation="silu", batch_size=batch)
    epochs = training.epochs_for(rows, known(s.batch_size), steps=400, least=4)
    return s.fill(epochs=epochs, learning_rate=0.012, weight_decay=0.1, centre=not is_table)


def _resolve(s: CorrelateSettings, data: Dataset) -> CorrelateSettings:
    s, fold = resolve_fallback(s, data).fill(method="dcca"), holdout.smallest(data)
    rows, widths = len(holdout.whole_part(s, fold).train), views.widths_of(fold.schemas)
    s = s.fill(components=max(1, min(50, *widths, rows // 20)))
    if (components := known(s.components)) > min(*widths, rows - 1):
        raise UsageError(
            f"{s.named('components')} is more than the data allows: the narrower view has "
            f"{min(widths)} columns, and there are {rows:,} training pairs."
        )
    if s.method == "kcca" and components > s.landmarks:
        raise UsageError(f"{s.named('components')} is more than {s.named('landmarks')}.")
    s = s if s.method == "cca" else s.fill(ridge=_RIDGE)
    if s.method in ("cca", "kcca"):
        training.refuse_encoder(s, "dcca or correlated_ae")
        return s
    if (s.method, s.solver, s.layers2) == (
        "dcca",
        "minibatch",
        None,
    ) and not training.has_own_network(s):
        s = _quick_recipe(s, rows, is_table=isinstance(data.schemas[0], TableSchema))
    width = training.default_width(max(widths))
    s = s.fill(layers=(width, width), activation="relu", dropout=0.0, outputs=components)
    outputs, full_batch = known(s.outputs), s.solver == "lbfgs"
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
    batch = rows if full_batch else known(s.batch_size)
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
    codes = network.outputs(known(encoder.network), x)
    return ((networks.forward(known(encoder.decoder), network.activation, codes) - x) ** 2).mean(
        axis=1
    )


def _reconstruction(s: CorrelateSettings, result: Trained, data: Dataset) -> float:
    both, weights = plan.networks_of(s, data.schemas), result.weights
    errors = [
        in_batches(
            _squared_errors, (known(both[i]), weights.views[i]), x, prepare=weights.scalings[i].rows
        )
        for i, x in enumerate(data.test.arrays)
    ]
    return float(np.mean(errors))


def _loadings(model: Correlator, data: Dataset) -> exhibits.Exhibit:
    """Each column's correlation with each of its own view's components, on the training rows."""
    columns = dict[str, list[np.ndarray]](view=[], column=[], component=[], loading=[])
    is_numbered = [*data.train.views] == ["x", "y"]
    for view, (x, schema) in enumerate(zip(data.train.arrays, data.schemas, strict=True)):
        both = (
            model.weights.scalings[view].rows(x[:_LOADING_ROWS]),
            model.features(x[:_LOADING_ROWS], view),
        )
        a, b = ((v - v.mean(axis=0)) / np.where(v.std(axis=0) > 0, v.std(axis=0), 1) for v in both)
        loadings = b.T @ a / len(a)
        names = (
            schema.names
            if isinstance(schema, TableSchema)
            else ["pixel {} {} {}".format(*place) for place in np.ndindex(schema.shape)]
        )
        order = np.argsort(-np.abs(loadings), axis=1, kind="stable")
        columns["view"].append(
            np.full(order.size, view if is_numbered else [*data.train.views][view])
        )
        columns["column"].append(np.array(names)[order].ravel())
        columns["component"].append(np.arange(1, len(order) + 1).repeat(len(names)))
        columns["loading"].append(
            np.take_along_axis(loadings, order, 1).ravel().astype(float).round(4)
        )
    joined = {name: np.concatenate(parts) for name, parts in columns.items()}
    order = np.lexsort((-np.abs(joined["loading"]), joined["component"]))
    return exhibits.table(
        "Loadings, strongest first", {name: cells[order] for name, cells in joined.items()}
    )


class Correlate(NetworkStudy[CorrelateSettings, Weights, list[np.ndarray]]):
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

    def score(self, predictor: Predictor, result: Trained, data: Dataset) -> Scored:
        return Scored(
            result.choices.score,
            *(predictor.features(x, i) for i, x in enumerate(data.test.arrays)),
        )

    def describe(
        self, s: CorrelateSettings, result: Trained, data: Dataset, held_out: HeldOut[Trained]
    ) -> Outcome:
        a, b, numbers = held_out.outputs, held_out.truth, np.arange(1, known(s.components) + 1)
        spectra = {
            name: column_correlations(*(code.astype(np.float64) for code in pair))
            for name, pair in {"validation": result.details, "test": (a, b)}.items()
        }
        p_values = correlation_p_values(a, b, held_out.groups, cross_validated=bool(data.folds))
        significant = int(np.sum(p_values < _LEVEL))
        columns = {
            "out_of": s.components,
            "significant_components": significant,
            **result.columns,
        }
        if s.method == "correlated_ae":
            networks_kept = (part for part in held_out.parts if not part.result.is_fallback)
            errors = [_reconstruction(s, trained, fold) for _, fold, trained in networks_kept]
            columns["reconstruction"] = float(np.mean(errors or np.nan))
        step = -(-len(a) // _SHOWN_POINTS)
        points = {
            f"component {n}": (a[::step, n - 1], b[::step, n - 1])
            for n in numbers[:_SHOWN_COMPONENTS]
        }
        series = {name: (numbers, values) for name, values in spectra.items()}
        tests = {"component": numbers, "correlation": spectra["test"], "p_value": p_values}
        shown = {
            "components": exhibits.table("Held-out components", tests),
            "loadings": _loadings(
                Correlator(plan.networks_of(s, data.schemas), result.weights), data
            ),
            "spectrum": exhibits.curves("Correlation spectrum", "component", "correlation", series),
            "paired_scores": exhibits.curves(
                "Held-out pairs", "view 0", "view 1", points, dots=True
            ),
            **training.learning_curves(result.choices.history, "correlation"),
        }
        finding = (
            f"The correlation is out of {s.components}, the number of components. Of these, "
            f"{significant or 'none'} {'are' if significant > 1 else 'is'} significant at the 5% "
            f"level: the least p-value, corrected for their number, is {p_values.min():.2g}."
        )
        history = {**recorded(result.choices.history), "spectrum": spectra}
        outcome = Outcome(columns, history, {"features": a, "features2": b}, shown, [finding])
        return with_verdict(outcome, s, held_out, result)

    def compare(self, results: Results) -> Mapping[str, exhibits.Exhibit]:
        traded = [s for s in results.settings if s.mean("reconstruction") is not None]
        if "correlation_weight" not in results.scanned or len(traded) < 2:
            return {}
        traded.sort(key=lambda setting: float(str(setting.values["correlation_weight"])))
        x, y = (
            np.array([s.mean(name) for s in traded]) for name in (results.test, "reconstruction")
        )
        title = "Reconstruction against correlation"
        return {
            "trade_off": exhibits.curves(
                title, "test correlation", "squared error", {"test": (x, y)}
            )
        }


STUDY = Correlate()
