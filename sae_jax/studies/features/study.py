"""The `features` study: learn filters from patches, convolve and pool, fit an SVM."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sae_jax.data import Dataset, ImageSchema, Schema, Source, load_labelled
from sae_jax.engine.scheduler import compute
from sae_jax.errors import UsageError, flag
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.random import keys
from sae_jax.optimize.gradient_check import check_gradient
from sae_jax.optimize.process import recorded, total
from sae_jax.reporting import panels
from sae_jax.reporting.metrics import Accuracy
from sae_jax.storage.trees import Tree, named
from sae_jax.studies.classification import with_class_results
from sae_jax.studies.features import filters, plan, resolve
from sae_jax.studies.features.classifier import GAMMAS
from sae_jax.studies.features.filters import LearntLayer
from sae_jax.studies.features.plan import FeaturesPredictor, FeaturesResult, FeaturesWeights
from sae_jax.studies.features.settings import PRESETS, FeaturesSettings
from sae_jax.studies.holdout import training_data
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import Evaluation, HeldOutResults, Outcome, Study

_SHOWN_FILTERS = 400
_PHOTO_SIDE, _THINNEST_PHOTO = 48, 16


def _gradient_check(s: FeaturesSettings, data: Dataset) -> str:
    """Compare the learner's gradient with finite differences first."""
    if s.learner == "pixels" or "lbfgs" not in LEARNERS[s.learner].solvers:
        raise UsageError(f"{s.named('learner')} has no cost for {flag('check_gradient')} to check.")
    first = s.layers[0].scalars
    small = s.layers[0].replace(hidden=min(first.hidden, 10), patches=min(first.patches, 100))
    sample = compute(filters.sample_task(small, training_data(small, data)))
    patches = sample.patches.astype(np.float64)
    learner, key = filters.learner_of(small).build(), keys(s.seed)[0]
    error = check_gradient(
        lambda params: total(learner.loss(learner.constrain(params), key, patches)),
        learner.init(key, patches),
    )
    return f"Gradient check: relative error {error:.1e}; under 1e-6 is right."


def _layer_outcome(s: FeaturesSettings, number: int, learnt: LearntLayer) -> Outcome:
    """Describe one layer. From the second layer on, names end in its number."""
    m, history, suffix = learnt.measures, recorded(learnt.history), f"_{number}" * (number > 1)
    shown = dict[str, panels.Panel]()
    if number == 1:
        shown["patches"] = panels.tiles("Sampled patches", learnt.shown)
        images = filters.filter_images(s, learnt, _SHOWN_FILTERS)
        shown["filters"] = panels.tiles("Filters", images, signed=True, compare=True)
    else:
        shown[f"units{suffix}"] = panels.tiles(
            f"What excites the first units of layer {number}",
            learnt.shown.reshape(-1, *learnt.shown.shape[2:]),
            rows=[f"unit {unit}" for unit in range(len(learnt.shown))],
        )
    if history:
        title = "The learner's cost" + f" in layer {number}" * (number > 1)
        shown[f"cost{suffix}"] = panels.losses(title, history)
    finding = f"Layer {number}. " * (len(s.layers) > 1) + (
        f"Mean activation {m.mean_activation:.3g}; "
        f"{m.active_units:.1f} units per patch above a tenth of the usual peak; "
        f"{m.dead_units} dead units of {s.layers[number - 1].hidden}; "
        f"{m.explained_variance:.1%} of the variance explained."
    )
    columns = {name + suffix: value for name, value in m._asdict().items()}
    return Outcome(columns, {f"learner{suffix}": history}, {}, shown, [finding])


class Features(Study[FeaturesSettings, FeaturesResult]):
    name = "features"
    settings = FeaturesSettings
    presets = PRESETS
    metric = Accuracy()
    sizes = ("hidden", "patches", "pool", "landmarks", "train_size")
    phases = {
        "learn_seconds": ("sample_patches", "sample_maps", "learn_filters"),
        "extract_seconds": ("extract", "extract_training"),
        "classify_seconds": ("kernel_features", "fit_svm"),
    }
    checks = {"check_gradient": _gradient_check}
    resolve, plan = staticmethod(resolve.resolve), staticmethod(plan.plan)

    def default_preset(self, data: Dataset) -> str | None:
        if not isinstance(schema := data.schemas[0], ImageSchema):
            return None
        is_large = schema.framed or math.prod(schema.shape[:2]) >= _PHOTO_SIDE**2
        return "photos" if is_large and min(schema.shape[:2]) >= _THINNEST_PHOTO else None

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        return load_labelled(source, validation=False, test_folds=test_folds, shrink=True)

    def baselines(
        self, given: FeaturesSettings, resolved: FeaturesSettings
    ) -> Mapping[str, FeaturesSettings]:
        pixels = FeaturesSettings(
            learner="pixels", train_size=given.train_size, grayscale=given.grayscale, folds=1
        )
        return {"pixels": pixels}

    def restore(self, s: FeaturesSettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        extractor = filters.extractor_of(s, schemas[0].shape)
        return FeaturesPredictor(extractor, s.classifier, named(FeaturesWeights, weights))

    def score(self, predictor: Predictor, result: FeaturesResult, data: Dataset) -> Evaluation:
        score = float(result.classifier.solution.score)
        return Evaluation(score if np.isfinite(score) else None, result.test_scores, data.test.y)

    def describe(
        self,
        s: FeaturesSettings,
        result: FeaturesResult,
        data: Dataset,
        held_out: HeldOutResults[FeaturesResult],
    ) -> Outcome:
        fit, tried = result.classifier, recorded(result.classifier.solution.tried)
        columns: dict[str, object] = {"cost": None}
        histories: dict[str, object] = {"learner": {}, "svm": tried}
        shown, findings = dict[str, panels.Panel](), list[str]()
        for number, learnt in enumerate(result.learnt, start=1):
            layer = _layer_outcome(s, number, learnt)
            columns |= layer.columns
            histories |= layer.history
            shown |= layer.panels
            findings += layer.findings
        columns["chosen_c"] = fit.solution.c
        columns |= {} if fit.gamma is None else {"chosen_gamma": fit.gamma}
        if s.svm_c is None:
            order = np.argsort(tried["c"])
            series = {"accuracy": (tried["c"][order], tried["score"][order])}
            shown["svm_c"] = panels.curves("Choosing C", "C", "held-out accuracy", series, log="x")
        if s.gamma is None and fit.gamma in (GAMMAS[0], GAMMAS[-1]):
            findings.append(f"The best gamma, {fit.gamma}, is at the edge of those tried. Scan it.")
        outcome = Outcome(columns, histories, {}, shown, findings)
        return with_class_results(outcome, data, held_out)


STUDY = Features()
