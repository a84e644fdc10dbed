"""The stages from images to filters."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.engine.tasks import Cost, Task, device_stage, host_stage, kept
from sae_jax.models import learning
from sae_jax.models.autoencoder import Params
from sae_jax.models.extraction import Convolution, Extractor, Filters, to_pixels
from sae_jax.models.learner import Learner
from sae_jax.models.learners import learner_named
from sae_jax.models.learning import Learning, Measures
from sae_jax.models.patch_codes import PatchCode, Whitening
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.batches import Report
from sae_jax.ops.compiler import compile_program
from sae_jax.ops.scaling import Scaling
from sae_jax.ops.whitening import whitening_matrix
from sae_jax.optimize.process import Fit, History, Process
from sae_jax.settings import Chosen, Config, known
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.holdout import Part, View, scale
from sae_jax.studies.learner_settings import learning_with

_SHOWN_PATCHES = 100


class Preparing(Config):
    grayscale: bool
    normalise: str
    whiten: str
    whiten_epsilon: float | None


class Sampling(Config):
    seed: int
    patch_images: int | None
    patches: int
    patch_size: int
    preparing: Preparing


class Sample(NamedTuple):
    patches: jax.Array
    """Normalised and whitened."""
    deviation: jax.Array
    whitening: Whitening
    shown: jax.Array


class Learnt(NamedTuple):
    filters: Filters
    measures: Measures
    shown: jax.Array
    history: History
    status: jax.Array


@compile_program
def _prepare(c: Preparing, scaling: Scaling, raw: jax.Array) -> Sample:
    pixels = to_pixels(raw, scaling, c.grayscale)
    patches = pixels.reshape(len(raw), -1)
    deviation = jnp.sqrt(jnp.mean(patch_ops.centre(patches) ** 2))
    patches = patch_ops.normalise(patches, c.normalise, deviation)
    whitening = Whitening(jnp.zeros_like(patches[0]), jnp.eye(patches.shape[1]))
    if c.whiten_epsilon is not None:
        matrix = whitening_matrix(patches, c.whiten, c.whiten_epsilon)
        whitening = Whitening(patches.mean(axis=0), matrix)
        patches = whitening(patches)
    return Sample(patches, deviation, whitening, pixels[:_SHOWN_PATCHES])


@host_stage
def sample_patches(c: Sampling, _: Report, part: Part, scaling: Scaling) -> Sample:
    raw = patch_ops.sample_patches(part.train.x[: c.patch_images], c.patch_size, c.patches, c.seed)
    return _prepare(c.preparing, scaling, jnp.asarray(raw))


@kept
@device_stage
def learn_filters(c: Learning, sample: Sample) -> Process[Learnt]:
    def describe(fit: Fit[Params]) -> Learnt:
        filters = Filters(sample.deviation, sample.whitening, fit.params)
        measures = learning.measure(c, fit.params, sample.patches)
        return Learnt(filters, measures, sample.shown, fit.history, fit.status)

    return learning.learn(c, sample.patches).then(describe)


def learner_of(s: FeaturesSettings) -> Chosen[Learner]:
    return learner_named(s.learner, s.hidden, s.values)


def learning_of(s: FeaturesSettings) -> Learning:
    return learning_with(s, learner_of(s), seed=s.seed)


def patch_width(s: FeaturesSettings, part: Part) -> int:
    return known(s.patch_size) ** 2 * (1 if s.grayscale else part.train.x.shape[3])


def sample_task(s: FeaturesSettings, part: Part) -> Task[Sample]:
    epsilon, width = None if s.whiten == "none" else s.whiten_epsilon, patch_width(s, part)
    config = Sampling.of(s, preparing=Preparing.of(s, whiten_epsilon=epsilon))
    cost = Cost(flops=400 * s.patches * width, memory=16 * width * (s.patches + width))
    return sample_patches(config, part.task, scale(View(), part.task), cost=cost)


def filters_task(s: FeaturesSettings, part: Part) -> Task[Learnt]:
    config, width = learning_of(s), patch_width(s, part)
    is_lloyd = "lloyd" in config.learner.kind.solvers
    rows = s.batch_size if config.adam else s.patches
    live_rows = min(s.patches, 50_000) if config.adam or is_lloyd else s.patches
    cost = Cost(
        flops=(6 if is_lloyd else 16) * (config.iterations or 0) * rows * width * s.hidden,
        memory=4 * s.patches * width + 12 * live_rows * s.hidden + 240 * width * s.hidden,
        step_flops=10 * rows * width * s.hidden if config.adam else np.inf,
    )
    return learn_filters(config, sample_task(s, part), cost=cost)


def extractor_of(s: FeaturesSettings) -> Extractor:
    if s.learner == "pixels":
        return Extractor.of(s, convolution=None)
    code = PatchCode(
        encoder=s.encoder,
        learner=learner_of(s) if s.encoder == "own" else None,
        threshold=s.threshold if s.encoder == "soft_threshold" else None,
    )
    normalise = s.normalise if s.extract_normalise == "same" else s.extract_normalise
    return Extractor.of(s, convolution=Convolution.of(s, code=code, normalise=normalise))


def filter_images(s: FeaturesSettings, learnt: Learnt, most: int = 400) -> np.ndarray:
    """The first filters as images. PCA's coordinates are not pixels, so it is undone for them."""
    kernel = np.asarray(learnt.filters.params["encoder"]["kernel"])[:, :most]
    if s.whiten == "pca":
        axes = np.asarray(learnt.filters.whitening.matrix)
        kernel = axes / np.linalg.norm(axes, axis=0) @ kernel
    return kernel.T.reshape(-1, *learnt.shown.shape[1:])
