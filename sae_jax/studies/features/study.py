"""The `features` study: learn filters from patches, convolve and pool, fit an SVM."""

from collections.abc import Mapping, Sequence

import numpy as np

from sae_jax.data import Dataset, Schema, Source, load_labelled
from sae_jax.engine.scheduler import compute
from sae_jax.engine.tasks import Task
from sae_jax.errors import UsageError, flag
from sae_jax.models.learners import LEARNERS
from sae_jax.ops.random import keys
from sae_jax.optimize.gradient_check import check_gradient
from sae_jax.optimize.process import recorded, total
from sae_jax.reporting import exhibits
from sae_jax.reporting.metrics import Accuracy
from sae_jax.storage.trees import Tree, named
from sae_jax.studies.classification import with_classes
from sae_jax.studies.features import filters, plan, resolve
from sae_jax.studies.features.classifier import GAMMAS
from sae_jax.studies.features.plan import PatchClassifier, Trained, Weights
from sae_jax.studies.features.presets import PRESETS
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.holdout import whole_part
from sae_jax.studies.study import HeldOut, Outcome, Predictor, Scored, Study


def _gradient_check(s: FeaturesSettings, data: Dataset) -> str:
    """Compare the learner's gradient with finite differences first."""
    if s.learner == "pixels" or "lbfgs" not in LEARNERS[s.learner].solvers:
        raise UsageError(f"{s.named('learner')} has no cost for {flag('check_gradient')} to check.")
    small = s.replace(hidden=min(s.hidden, 10), patches=min(s.patches, 100))
    patches = compute(filters.sample_task(small, whole_part(small, data))).patches.astype(
        np.float64
    )
    learner, key = filters.learner_of(small).build(), keys(s.seed)[0]
    error = check_gradient(
        lambda params: total(learner.loss(learner.constrain(params), key, patches)),
        learner.init(key, patches),
    )
    return f"Gradient check: relative error {error:.1e}; under 1e-6 is right."


class Features(Study[FeaturesSettings, Trained]):
    name = "features"
    settings = FeaturesSettings
    presets = PRESETS
    metric = Accuracy()
    sizes = ("hidden", "patches", "pool", "landmarks", "train_size")
    phases = {
        "learn_seconds": ("sample_patches", "learn_filters"),
        "extract_seconds": ("extract_training", "extract_test"),
        "classify_seconds": ("kernel_features", "fit_svm"),
    }
    checks = {"check_gradient": _gradient_check}

    def load(self, source: Source, test_folds: int | None) -> Dataset:
        return load_labelled(source, validation=False, test_folds=test_folds)

    def resolve(self, s: FeaturesSettings, data: Dataset) -> FeaturesSettings:
        return resolve.resolve(s, data)

    def baselines(
        self, given: FeaturesSettings, resolved: FeaturesSettings
    ) -> Mapping[str, FeaturesSettings]:
        pixels = FeaturesSettings(
            learner="pixels", train_size=given.train_size, grayscale=given.grayscale, folds=1
        )
        return {"pixels": pixels}

    def plan(self, s: FeaturesSettings, data: Dataset) -> Task[Trained]:
        return plan.plan(s, data)

    def restore(self, s: FeaturesSettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        return PatchClassifier(filters.extractor_of(s), s.classifier, named(Weights, weights))

    def score(self, predictor: Predictor, result: Trained, data: Dataset) -> Scored:
        score = float(result.classifier.solution.score)
        return Scored(score if np.isfinite(score) else None, result.test_scores, data.test.y)

    def describe(
        self, s: FeaturesSettings, result: Trained, data: Dataset, held_out: HeldOut[Trained]
    ) -> Outcome:
        fit, learnt, tried = (
            result.classifier,
            result.learnt,
            recorded(result.classifier.solution.tried),
        )
        columns = {
            "cost": None,
            **(learnt.measures._asdict() if learnt else {}),
            "chosen_c": fit.solution.c,
        }
        columns |= {} if fit.gamma is None else {"chosen_gamma": fit.gamma}
        shown, findings = dict[str, exhibits.Exhibit](), []
        if learnt:
            shown["patches"] = exhibits.tiles("Sampled patches", learnt.shown)
            images, m = filters.filter_images(s, learnt), learnt.measures
            shown["filters"] = exhibits.tiles("Filters", images, signed=True, compare=True)
            findings.append(
                f"Mean activation {m.mean_activation:.3g}; {m.active_units:.1f} units active per "
                f"patch; {m.dead_units} dead units of {s.hidden}; {m.explained_variance:.1%} of "
                "the variance explained."
            )
        if history := recorded(learnt.history if learnt else {}):
            shown["cost"] = exhibits.losses("The learner's cost", history)
        if s.svm_c is None:
            order = np.argsort(tried["c"])
            series = {"accuracy": (tried["c"][order], tried["score"][order])}
            shown["svm_c"] = exhibits.curves(
                "Choosing C", "C", "held-out accuracy", series, log="x"
            )
        if s.gamma is None and fit.gamma in (GAMMAS[0], GAMMAS[-1]):
            findings.append(f"The best gamma, {fit.gamma}, is at the edge of those tried. Scan it.")
        own = Outcome(columns, {"learner": history, "svm": tried}, {}, shown, findings)
        return with_classes(own, data, held_out)


STUDY = Features()
