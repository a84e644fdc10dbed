"""The `learn` study: a sparse dictionary of unlabelled rows, judged on held-out ones."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from sae_jax.data import Dataset, ImageSchema, Schema, Source, Split, TableSchema, load_unlabelled
from sae_jax.data.harvested import Origin
from sae_jax.data.lazy import widened
from sae_jax.errors import UsageError, flag
from sae_jax.harvesting import process
from sae_jax.models.learner import is_affine, takes_targets
from sae_jax.models.learners import LEARNERS
from sae_jax.models.learning import FeatureStats
from sae_jax.models.sparse_coder import SparseCoder
from sae_jax.ops.batches import Report
from sae_jax.ops.compiler import devices
from sae_jax.ops.random import host_generator
from sae_jax.optimize import optimizers
from sae_jax.optimize.process import recorded
from sae_jax.reporting import panels
from sae_jax.reporting.panels import Panel
from sae_jax.reporting.results import Results
from sae_jax.settings import Value, not_none
from sae_jax.storage.trees import Tree, named
from sae_jax.studies.holdout import check_limit
from sae_jax.studies.learn import exchange, figures, judging, plan, probes, sharing, starting
from sae_jax.studies.learn.coder import Coder, Weights, learner_of
from sae_jax.studies.learn.plan import Trained
from sae_jax.studies.learn.scores import UnexplainedVariance, description_bits
from sae_jax.studies.learn.settings import BASELINES, PCA, PRESETS, RIDGE, SHARED, LearnSettings
from sae_jax.studies.learn.tiling import Tiling
from sae_jax.studies.learner_settings import reads_active, with_solver
from sae_jax.studies.predictor import Predictor
from sae_jax.studies.study import Evaluation, HeldOutResults, ImportedModel, Outcome, Study

_WHOLE_IMAGE_PIXELS, _PATCH_SIZE = 256, 8
_MIXED_UNITS = 10
"""Columns whose deviations differ by more than this factor are taken to be in different units."""
_EXPANSION, _ROWS_A_UNIT = 8, 16
_FIRINGS, _CROWDED_FIRINGS = 12_000, 140_000
"""How often an average unit should fire in training, for the rare ones to find their directions.
Units of a row blur each other's gradients, so it is at least the second times active / inputs."""
_INPUTS_AN_ACTIVE_UNIT = 6
"""With fewer, a code can fit a row with wrong directions, so annealing starts no denser."""
_FEWEST_STEPS, _SMALL_DATA_STEPS, _MOST_PATCH_STEPS, _MOST_PASSES = 500, 1000, 2000, 25
_TUNED_STEPS = 500
"""A learner's own rate suits a run this short. A longer one gains from less noise."""
_TUNING_PACE = 0.3
_WIDEST_WHITENED = 8192
_SHORT_MEMORY = {"beta1": 0.6, "beta2": 0.9}
"""A unit's rows change as it turns, so its old gradients soon mislead."""
_DENSE = 0.1
"""A unit that more than this share of rows use is dense."""
_FEWEST_FIRINGS = 5


def _in_mixed_units(data: Dataset) -> bool:
    for schema, x in zip(data.schemas, data.train[:10_000].views.values(), strict=True):
        if isinstance(schema, TableSchema) and schema.named:
            spreads = np.std(widened(x), axis=0, dtype=np.float64)
            if spreads.max() > _MIXED_UNITS * spreads.min(where=spreads > 0, initial=np.inf):
                return True
    return False


def _resolve_rows(s: LearnSettings, data: Dataset) -> LearnSettings:
    check_limit("train_size", s.train_size, len(data.train), "training examples")
    if isinstance(schema := data.schemas[0], ImageSchema):
        height, width = schema.shape[:2]
        whole = height * width <= _WHOLE_IMAGE_PIXELS
        s = s.fill(patch_size=max(height, width) if whole else _PATCH_SIZE)
        check_limit("patch_size", s.patch_size, max(height, width), "pixels of an image's side")
    elif s.patch_size is not None:
        raise UsageError(f"{flag('patch_size')} cuts images, but the data is rows. Omit it.")
    return s if s.scale else s.fill(scale="columns" if _in_mixed_units(data) else "shared")


def _resolve_dictionary(s: LearnSettings, rows: int, width: int) -> LearnSettings:
    usual = max(1, min(32, width // 8))
    if s.learner == PCA:
        s = s.fill(active=usual)
        return s.replace(hidden=min(not_none(s.active), width))
    if s.learner == RIDGE:
        return s.replace(hidden=1)
    asked = s
    # A tied kernel's rows are inputs and not units, so `row_adam` does not suit it.
    s = s.fill(optimizer="adam" if s.tied else None).fill(**LEARNERS[s.learner].defaults)
    roomy = min(_EXPANSION * width, rows // _ROWS_A_UNIT)
    s = s.fill(hidden=max(roomy, 2 * (s.active or usual)))
    s = s.fill(active=min(usual, not_none(s.hidden)))
    if asked.k_anneal is None and s.k_anneal is not None:
        most = min(width, not_none(s.hidden)) / (_INPUTS_AN_ACTIVE_UNIT * not_none(s.active))
        s = s.replace(k_anneal=round(float(np.clip(most, 1, s.k_anneal)), 2))
    own = LEARNERS.specs(s.learner)
    return s.fill(**{n: own[n].default for n in SHARED if n in own and not own[n].optional})


def _steps(s: LearnSettings, rows: int, width: int, *, are_patches: bool) -> int:
    """What the dictionary needs, short of learning the rows by heart, and at least one pass."""
    one_pass = rows / not_none(s.batch_size)
    firings = max(_FIRINGS, _CROWDED_FIRINGS * not_none(s.active) / width)
    needed = firings * not_none(s.hidden) / (not_none(s.active) * not_none(s.batch_size))
    needed = np.clip(needed, _FEWEST_STEPS, max(_SMALL_DATA_STEPS, _MOST_PASSES * one_pass))
    steps = max(needed, min(one_pass, _MOST_PATCH_STEPS) if are_patches else one_pass)
    return 100 * math.ceil(steps / 100)  # A round number divides into rounds of equal length.


def _resolve_preconditioning(s: LearnSettings, width: int) -> LearnSettings:
    """It costs a product of width x width, which only a wider dictionary makes up for, or a
    skip path, which learns slowly without it."""
    learner = learner_of(s).build()
    is_possible = takes_targets(learner) and is_affine(learner)
    if s.precondition and not is_possible:
        raise UsageError(
            f"{flag('precondition')} needs an untied learner that takes targets and keeps the "
            "usual `encode`. Omit it."
        )
    is_worth_it = learner.hidden >= 2 * width or bool(s.skip and width <= _WIDEST_WHITENED)
    is_sparse = isinstance(learner, SparseCoder)
    is_plug_in = s.learner in LEARNERS.plugged  # Its `constrain` may mean the rows as they are.
    return s.fill(precondition=is_possible and is_worth_it and is_sparse and not is_plug_in)


def _resolve_optimizer(s: LearnSettings, rate: float) -> LearnSettings:
    optimizers.check(not_none(s.optimizer))
    read = optimizers.settings_read_by(not_none(s.optimizer))
    for name in ("learning_rate", *_SHORT_MEMORY):
        if name not in read and getattr(s, name) is not None:
            raise UsageError(f"{s.named('optimizer')} takes no {flag(name)}. Omit it.")
    s = s.fill(**_SHORT_MEMORY) if s.optimizer in ("adam", "row_adam") else s
    rate *= (2 if s.skip is None else 4) if s.precondition else 1
    rate *= _TUNING_PACE if s.init else 1
    calm = min(1, _TUNED_STEPS / (s.iterations or 1)) ** 0.5
    return s.fill(learning_rate=float(f"{rate * calm:.2g}") if read else None)


def _resolve_target(s: LearnSettings, *, has_target: bool) -> LearnSettings:
    if not has_target:
        if s.skip or s.learner == RIDGE:
            raise UsageError(
                f"{flag('skip') if s.skip else s.named('learner')} is for a transcoder. Give its "
                f"target with {flag('data2')} or {flag('target')}."
            )
        return s.replace(skip=None)
    if s.learner != RIDGE and (s.solver == "lbfgs" or not takes_targets(learner_of(s).build())):
        raise UsageError(
            f"{s.named('learner')} cannot predict a target. A transcoder needs an untied learner, "
            "trained by minibatches, whose `step` or `loss` takes `y`, such as topk_ae."
        )
    return s.fill(skip=True)


def resolve(s: LearnSettings, data: Dataset) -> LearnSettings:
    s = _resolve_rows(s, data)
    if s.init:
        s = starting.resolve(s, data)
    elif s.iterations == 0:
        raise UsageError(
            f"{flag('iterations')}=0 judges a dictionary. Name one with {flag('init')}."
        )
    tiling = Tiling.for_data(data, s.patch_size)
    rows = (s.train_size or len(data.train)) * tiling.patches
    s = _resolve_target(_resolve_dictionary(s, rows, tiling.width), has_target=data.has_target)
    check_limit("devices", s.devices, len(devices()), "devices that JAX sees")
    if s.learner in BASELINES:
        return s
    kind = LEARNERS[s.learner]
    s = with_solver(s, kind, rows=np.inf)
    if s.solver != "adam" or "adam" not in kind.solvers:
        return s
    s = s.fill(batch_size=int(np.clip(rows // 8, 16, 1024)))
    s = s.replace(batch_size=max(2, min(not_none(s.batch_size), rows)))
    s = s.fill(iterations=_steps(s, rows, tiling.width, are_patches=tiling.tiles > 1))
    s = _resolve_preconditioning(s, tiling.width)
    return _resolve_optimizer(s.fill(optimizer="adam"), kind.rate)


def _coder(s: LearnSettings, weights: Weights, schemas: Sequence[Schema]) -> Coder:
    tiling = Tiling.of(schemas, s.patch_size, has_target=weights.target is not None)
    shape = (tiling.width,) if tiling.views else schemas[-1].shape
    return Coder(learner_of(s, tiling.target), weights, tiling, shape)


def _scored_rows(split: Split) -> Split:
    """A fair sample of held-out rows whose groups are too large to hold in memory."""
    x, *_ = split.views.values()
    if x.ndim > 2 or len(x) <= (most := max(plan.most_held(x.shape[1]), 10_000)):
        return split
    return split[np.sort(host_generator(0, "held out").permutation(len(x))[:most])]


def _baseline(s: LearnSettings, learner: str, components: int | None) -> dict[str, LearnSettings]:
    same = {name: getattr(s, name) for name in (*Learn.task, "scale")} | {"judged_tokens": 0}
    return {learner: LearnSettings.of({"learner": learner, "active": components, **same})}


def _about_units(
    found: FeatureStats, data: Dataset, tiling: Tiling
) -> tuple[dict[str, object], list[str]]:
    """Cells of results.csv, and findings."""
    density = np.asarray(found.density, np.float64)
    hidden, rows = len(density), len(plan.validation_examples(data, tiling)) * tiling.tiles
    l0, dead, dense = round(density.sum(), 3), np.sum(density == 0), np.sum(density > _DENSE)
    bits = description_bits(float(found.fvu), l0, hidden, tiling.target or tiling.width)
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
    if dead and rows * l0 < _FEWEST_FIRINGS * hidden:
        findings.append("With so few validation rows, a rare unit may only look dead.")
    return columns, findings


class Learn(Study[LearnSettings, Trained]):
    name = "learn"
    settings = LearnSettings
    presets = PRESETS
    metric = UnexplainedVariance()
    sizes = ("hidden", "batch_size")
    task = ("train_size", "patch_size")
    phases = {"learn_seconds": ("sample_rows", "feed_rows", "train_on_feed", "train_on_sample")}
    paired, takes_models, classifies = True, True, False
    resolve, plan = staticmethod(resolve), staticmethod(plan.plan)

    def implied(self, given: Mapping[str, object]) -> Mapping[str, object]:
        if given.get("init") is None:
            return given
        found = starting.implied(given["init"])
        return {**found, **given, "init": found["init"]}

    def load(self, source: Source, test_folds: int | None, named: Collection[str] = ()) -> Dataset:
        if test_folds not in (None, 1):
            raise UsageError(f"learn holds its test rows out once. Omit {flag('test_folds')}.")
        data = load_unlabelled(source, validation=True, images="patch_size" in named)
        if data.harvested:
            process.leave_room()
        if min(len(data.validation), len(data.test)) < 2:
            raise UsageError(
                f"{data.description['source']} has too few rows to measure a variance on those "
                "that are held out. Give more."
            )
        validation, test = map(_scored_rows, (data.validation, data.test))
        data.description["sizes"] |= {"validation": len(validation), "test": len(test)}
        return dataclasses.replace(data, validation=validation, test=test)

    def baselines(
        self, given: LearnSettings, resolved: LearnSettings
    ) -> Mapping[str, LearnSettings]:
        if resolved.skip is not None:
            return _baseline(resolved, RIDGE, None)
        kind = None if resolved.learner == PCA else LEARNERS[resolved.learner]
        is_steered = not kind or (issubclass(kind, SparseCoder) and reads_active(resolved, kind))
        return _baseline(resolved, PCA, resolved.active) if is_steered else {}

    def later_baselines(
        self, s: LearnSettings, columns: Mapping[str, Value]
    ) -> Mapping[str, LearnSettings]:
        l0 = columns.get("l0") if s.skip is None else None
        return _baseline(s, PCA, max(1, round(l0))) if isinstance(l0, float) else {}

    def origin(self, s: LearnSettings, data: Dataset) -> Origin:
        own, *others = data.origins
        if not (own and all(others)):
            return (own if data.has_target else {}) or (starting.origin_of(s) if s.init else {})
        if not data.has_target:
            return (
                {"views": dict(zip(data.train.views, data.origins, strict=True))} if others else own
            )
        if others[0]["model_name"] != own["model_name"]:
            return own
        return own | {"hook_name_out": others[0]["hook_name"], "target": others[0]["hook"]}

    def restore(self, s: LearnSettings, weights: Tree, schemas: Sequence[Schema]) -> Predictor:
        return _coder(s, named(Weights, weights), schemas)

    def score(self, predictor: Predictor, result: Trained, data: Dataset) -> Evaluation:
        coder = cast(Coder, predictor)
        tiling, fvu = coder.tiling, float(not_none(result.feature_stats).fvu)
        rows, targets = tiling.input_rows(data.test), tiling.target_rows(data.test)
        both = coder.rebuilt(rows), rows if targets is None else targets
        if tiling.views:  # Pooled, the FVU is then the mean of the views' own.
            balance = tiling.balance(rows).astype(rows.dtype)
            both = both[0] * balance, rows * balance
        outputs, truth = (part.reshape(len(data.test), tiling.tiles, -1) for part in both)
        return Evaluation(fvu if np.isfinite(fvu) else None, outputs, truth)

    def describe(
        self, s: LearnSettings, result: Trained, data: Dataset, held_out: HeldOutResults[Trained]
    ) -> Outcome:
        found, coder = not_none(result.feature_stats), _coder(s, result.weights, data.schemas)
        tiling, names = coder.tiling, [*data.train.views]
        columns, findings = _about_units(found, data, tiling)
        predictions = {"squared_error": held_out.tallies[:, 0]}
        if s.learner == RIDGE:
            return Outcome({"l0": 0.0, "val_bits": columns["val_bits"]}, {}, predictions, {})
        if tiling.views:
            both = map(tiling.apart, (held_out.outputs, held_out.truth))
            fvus = dict(zip(names, map(self.metric.score, *both, strict=True), strict=True))
            columns |= {f"test_fvu_{name}": fvu for name, fvu in fvus.items()}
            each = " and ".join(f"{fvu:.4g} for {name}" for name, fvu in fvus.items())
            findings.insert(0, f"That is the mean over the views: {each}.")
        findings += starting.other_origin(s, data) if s.init else []
        judged, said = judging.judge(coder, data, self.origin(s, data), s.judged_tokens)
        probed, tables, verdicts = probes.probe(coder, data) if s.learner != PCA else ({}, {}, [])
        columns, findings = columns | judged | probed, findings + said + verdicts
        about = {}
        if shares := result.weights.sharing:
            counts, drawn, said = sharing.described(shares, names)
            columns, tables, findings = columns | counts, {**drawn, **tables}, findings + said
            about = sharing.unit_columns(shares, names)
        shown = {
            **tables,
            "density": figures.density_histogram(np.asarray(found.density, np.float64)),
            "units": figures.units_table(found, data, tiling, about),
            **dict(figures.pictures(found, coder.dictionary, data, tiling)),
        }
        if history := recorded(result.history):
            shown["cost"] = panels.losses("The learner's cost", history)
        return Outcome(columns, {"learner": history}, predictions, shown, findings)

    def compare(self, results: Results) -> Mapping[str, Panel]:
        made = {
            "frontier": figures.frontier(results, "fvu", "test FVU"),
            "frontier_kl": figures.frontier(results, "kl", "KL in the model"),
            "frontier_ce": figures.frontier(results, "ce_increase", "rise in cross-entropy"),
            "frontier_output": figures.frontier(results, "output_fvu", "FVU of the last layer"),
            "agreement": figures.agreement_table(results),
        }
        return {name: panel for name, panel in made.items() if panel}

    def pages(
        self, predictor: Predictor, data: Dataset, title: str, report: Report
    ) -> Mapping[str, bytes]:
        from sae_jax.studies.learn import browser

        return {"units.html": browser.page_of(cast(Coder, predictor), data, title, report)}

    def export(
        self, s: LearnSettings, predictor: Predictor, origin: Origin, library: str
    ) -> Mapping[str, bytes]:
        if library not in exchange.EXPORTS:
            names = " or ".join(exchange.EXPORTS)
            raise UsageError(f"{flag('to')}={library} is not possible: give {names}.")
        return exchange.EXPORTS[library](s, cast(Coder, predictor), origin)

    def adopt(self, place: Path) -> ImportedModel | None:
        return exchange.adopt(place)


STUDY = Learn()
