"""The `learn` study: train a sparse dictionary on unlabelled rows, and score held-out ones."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import cast

import numpy as np

from sae_jax.data import Dataset, Schema, Source, Split, load_unlabelled
from sae_jax.data.harvested import Origin
from sae_jax.errors import UsageError, flag
from sae_jax.harvesting import process
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.models.learners import LEARNERS
from sae_jax.models.learning import FeatureStats
from sae_jax.models.sparse_coder import SparseCoder
from sae_jax.ops.random import host_generator
from sae_jax.optimize.process import recorded
from sae_jax.reporting import panels
from sae_jax.settings import Value, not_none
from sae_jax.storage.trees import Tree, named
from sae_jax.studies.learn import exchange, figures, judging, plan, probes, sharing, warm_start
from sae_jax.studies.learn.coder import Coder, CoderWeights, learner_of
from sae_jax.studies.learn.plan import LearnResult
from sae_jax.studies.learn.resolve import resolve
from sae_jax.studies.learn.scores import UnexplainedVariance, description_bits
from sae_jax.studies.learn.settings import PCA, PRESETS, RIDGE, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.learner_settings import reads_active
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import Evaluation, HeldOutResults, Outcome, Study

_DENSE_SHARE, _MIN_FIRINGS = 0.1, 5


def _subsample(split: Split) -> Split:
    """A random sample of held-out rows, if large groups have made them too many for memory."""
    x, *_ = split.views.values()
    if x.ndim > 2 or len(x) <= (most := max(plan.rows_in_memory(x.shape[1]), 10_000)):
        return split
    return split[np.sort(host_generator(0, "held out").permutation(len(x))[:most])]


def _baseline(s: LearnSettings, learner: str, components: int | None) -> dict[str, LearnSettings]:
    same = {name: getattr(s, name) for name in (*Learn.task, "scale")} | {"judged_tokens": 0}
    return {learner: LearnSettings.of({"learner": learner, "active": components, **same})}


def _describe_sparsity(
    stats: FeatureStats, data: Dataset, tiling: Tiling
) -> tuple[dict[str, object], list[str]]:
    """Columns of results.csv and findings about how often the units fire."""
    density = np.asarray(stats.density, np.float64)
    hidden, rows = len(density), len(plan.validation_examples(data, tiling)) * tiling.tiles
    l0, dead, dense = round(density.sum(), 3), np.sum(density == 0), np.sum(density > _DENSE_SHARE)
    bits = description_bits(float(stats.fvu), l0, hidden, tiling.target or tiling.width)
    columns = {"l0": l0, "dead_units": dead, "dense_units": dense, "val_bits": bits}
    findings = [
        f"On {rows:,} validation rows, a row uses {l0:,.1f} of the {hidden:,} units; {dead:,} "
        f"are dead, and {dense:,} fire on more than a tenth of the rows."
    ]
    if any(data.left_out.values()):
        columns |= {f"{kind}_rows": count for kind, count in data.left_out.items()}
        findings.append(
            "Left out of training and of every figure: {padding:,} rows of padding, and "
            "{huge:,} huge rows.".format(**data.left_out)
        )
    if dead and rows * l0 < _MIN_FIRINGS * hidden:
        findings.append("With so few validation rows, a rare unit may only look dead.")
    return columns, findings


class Learn(Study[LearnSettings, LearnResult]):
    name = "learn"
    settings = LearnSettings
    presets = PRESETS
    metric = UnexplainedVariance()
    sizes = ("hidden", "batch_size")
    task = ("train_size", "patch_size")
    phases = {"learn_seconds": ("sample_rows", "stream_rows", "train_on_stream", "train_on_sample")}
    paired, reads_activations, classifies = True, True, False
    resolve, plan = staticmethod(resolve), staticmethod(plan.plan)
    compare, adopt = staticmethod(figures.compare_trials), staticmethod(exchange.import_model)

    def implied(self, given: Mapping[str, object]) -> Mapping[str, object]:
        return given if given.get("init") is None else warm_start.with_inherited(given)

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        if test_folds not in (None, 1):
            raise UsageError(f"learn holds its test rows out once. Omit {flag('test_folds')}.")
        data = load_unlabelled(source, validation=True, images="patch_size" in named)
        if data.harvested:
            process.disable_preallocation()
        if min(len(data.validation), len(data.test)) < 2:
            raise UsageError(
                f"{data.description['source']} has too few rows to measure a variance on those "
                "that are held out. Give more."
            )
        validation, test = _subsample(data.validation), _subsample(data.test)
        data.description["sizes"] |= {"validation": len(validation), "test": len(test)}
        return dataclasses.replace(data, validation=validation, test=test)

    def baselines(
        self, given: LearnSettings, resolved: LearnSettings
    ) -> Mapping[str, LearnSettings]:
        if resolved.skip is not None:
            return _baseline(resolved, RIDGE, None)
        # PCA gets as many components as the trial's L0. Some learners know it only after training.
        kind = None if resolved.learner == PCA else LEARNERS[resolved.learner]
        knows_l0 = not kind or (issubclass(kind, SparseCoder) and reads_active(resolved, kind))
        return _baseline(resolved, PCA, resolved.active) if knows_l0 else {}

    def later_baselines(
        self, s: LearnSettings, columns: Mapping[str, Value]
    ) -> Mapping[str, LearnSettings]:
        l0 = columns.get("l0") if s.skip is None else None
        return _baseline(s, PCA, max(1, round(l0))) if isinstance(l0, float) else {}

    def origin(self, s: LearnSettings, data: Dataset) -> Origin:
        first, *others = data.origins
        if data.has_target and first:
            if not (target := others[0]) or target["model_name"] != first["model_name"]:
                return first
            return first | {"hook_name_out": target["hook_name"], "target": target["hook"]}
        if not all(data.origins):
            return warm_start.load_model(s.init).origin if s.init else {}
        views = dict(zip(data.train.views, data.origins, strict=True))
        return {"views": views} if others else first

    def restore(self, s: LearnSettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        saved = named(CoderWeights, weights)
        tiling = Tiling.of(schemas, s.patch_size, has_target=saved.target is not None)
        return Coder(learner_of(s, tiling.target), saved, tiling)

    def score(self, predictor: Predictor, result: LearnResult, data: Dataset) -> Evaluation:
        coder = cast(Coder, predictor)
        tiling, fvu = coder.tiling, float(not_none(result.feature_stats).fvu)
        rows, targets = tiling.input_rows(data.test), tiling.target_rows(data.test)
        outputs, truth = coder.rebuilt(rows), rows if targets is None else targets
        if tiling.views:  # These weights make the pooled FVU the mean of the views' FVUs.
            weights = tiling.view_weights(rows).astype(rows.dtype)
            outputs, truth = outputs * weights, truth * weights
        shape = len(data.test), tiling.tiles, -1
        validation = fvu if np.isfinite(fvu) else None
        return Evaluation(validation, outputs.reshape(shape), truth.reshape(shape))

    def describe(
        self,
        s: LearnSettings,
        result: LearnResult,
        data: Dataset,
        held_out: HeldOutResults[LearnResult],
    ) -> Outcome:
        stats, tiling = not_none(result.feature_stats), Tiling.for_data(data, s.patch_size)
        coder = Coder(learner_of(s, tiling.target), result.weights, tiling)
        columns, findings = _describe_sparsity(stats, data, tiling)
        predictions = {"squared_error": held_out.tallies[:, 0]}
        if s.learner == RIDGE:
            return Outcome({"l0": 0.0, "val_bits": columns["val_bits"]}, {}, predictions, {})
        if tiling.views:
            outputs, truth = map(tiling.split_views, (held_out.outputs, held_out.truth))
            scores = map(self.metric.score, outputs, truth, strict=True)
            fvus = dict(zip(data.train.views, scores, strict=True))
            columns |= {f"test_fvu_{name}": fvu for name, fvu in fvus.items()}
            each = " and ".join(f"{fvu:.4g} for {name}" for name, fvu in fvus.items())
            findings.insert(0, f"That is the mean over the views: {each}.")
        if s.init:
            findings += warm_start.compare_origins(s.init, data)
        sections = [judging.judge(coder, data, self.origin(s, data), s.judged_tokens)]
        if data.classes and s.learner != PCA:
            sections.append(probes.probe(coder, data))
        if result.weights.sharing:
            sections.append(sharing.describe(result.weights.sharing, [*data.train.views]))
        shown = figures.describe_units(stats, coder, data)
        for section in sections:
            columns, findings = columns | section.columns, findings + section.findings
            shown = section.panels | shown
        if history := recorded(result.history):
            shown["cost"] = panels.losses("The learner's cost", history)
        return Outcome(columns, {"learner": history}, predictions, shown, findings)

    def pages(
        self, predictor: Predictor, data: Dataset, title: str, report: ProgressCallback
    ) -> Mapping[str, bytes]:
        from sae_jax.studies.learn import browser

        return {"units.html": browser.render(cast(Coder, predictor), data, title, report)}

    def export(
        self, s: LearnSettings, predictor: Predictor, origin: Origin, library: str
    ) -> Mapping[str, bytes]:
        if library not in exchange.EXPORTERS:
            names = " or ".join(exchange.EXPORTERS)
            raise UsageError(f"{flag('to')}={library} is not possible: give {names}.")
        return exchange.EXPORTERS[library](s, cast(Coder, predictor), origin)


STUDY = Learn()
