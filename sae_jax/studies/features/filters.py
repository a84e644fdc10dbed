"""The stages from images to pooled features."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import Dataset
from sae_jax.engine.tasks import Host, StageSettings, Task, device_stage, host_stage
from sae_jax.models import filter_learning, learners
from sae_jax.models.extraction import Extractor, to_pixels
from sae_jax.ops import patches as patch_ops
from sae_jax.ops.compiler import compile_program, exact_dot
from sae_jax.ops.whitening import whitening_matrix
from sae_jax.optimize.process import Process
from sae_jax.settings import Picked
from sae_jax.studies.features.settings import FeaturesSettings
from sae_jax.studies.scaling import Scaling, scaling_task

_SHOWN_PATCHES = 100
_SAMPLING = (
    "seed", "train_size", "patch_images", "patches", "patch_size", "grayscale", "normalise",
    "whiten", "whiten_epsilon",
)  # fmt: skip


@functools.partial(compile_program, static_argnums=(0, 1, 2))
def _prepare(
    grayscale: bool, normalise: str, whiten: str, epsilon: float, scaling: Scaling, raw: jax.Array
) -> dict[str, Any]:
    pixels = to_pixels(raw, scaling, grayscale)
    patches = pixels.reshape(len(raw), -1)
    deviation = jnp.sqrt(jnp.mean(patch_ops.centre(patches) ** 2))
    patches = patch_ops.normalise(patches, normalise, deviation)
    mean, matrix = jnp.zeros_like(patches[0]), jnp.eye(patches.shape[1])
    if whiten != "none":
        mean, matrix = patches.mean(axis=0), whitening_matrix(patches, whiten, epsilon)
        patches = exact_dot(patches - mean, matrix)
    front = scaling | {"deviation": deviation, "mean": mean, "whitening": matrix}
    return {"patches": patches, "front": front, "shown": pixels[:_SHOWN_PATCHES]}


@host_stage()
def sample_patches(s: StageSettings, host: Host, scaling: Scaling) -> Any:
    images = host.data.train.x[: s.train_size][: s.patch_images]
    raw = patch_ops.sample_patches(images, s.patch_size, s.patches, s.seed)
    return _prepare(s.grayscale, s.normalise, s.whiten, s.whiten_epsilon, scaling, raw)


@device_stage(keep=True)
def learn_filters(s: StageSettings, sample: dict[str, Any]) -> Process:
    def describe(fit: dict[str, Any]) -> dict[str, Any]:
        return {
            "weights": sample["front"] | fit["params"]["encoder"],
            "measures": filter_learning.measure(s, fit["params"], sample["patches"]),
            "shown": sample["shown"],
            "history": fit["history"],
            "status": fit["status"],
        }

    return filter_learning.learn(s, sample["patches"]).then(describe)


@host_stage()
def no_filters(_: StageSettings, __: Host, scaling: Scaling) -> Any:
    return {"weights": scaling}


def learner_settings(s: FeaturesSettings) -> Picked:
    learner = learners.get(s.learner)
    names = ["seed", "learner", "hidden", *learner.settings]
    if learner.loss or learner.refit:
        names.append("iterations")
    if learner.loss:
        names += ["solver", *(["batch_size", "learning_rate"] if s.solver == "adam" else [])]
    return s.pick(*names)


def patch_width(s: Any, data: Dataset) -> int:
    return s.patch_size**2 * (1 if s.grayscale else data.train.x.shape[3])


def filters_task(s: Any, data: Dataset) -> Task:
    if s.learner == "pixels":
        return no_filters(s.pick(), scaling_task(s), flops=0, memory=0)
    width, learner = patch_width(s, data), learners.get(s.learner)
    size = 4 * s.patches * width
    sample = sample_patches(
        s.pick(*_SAMPLING), scaling_task(s), flops=100 * size, memory=4 * size + 16 * width**2
    )
    full_batch = learner.loss is not None and s.solver == "lbfgs"
    rows = s.patches if full_batch or learner.refit else s.batch_size if learner.loss else 0
    live_rows = s.patches if full_batch else min(s.patches, 50_000)
    return learn_filters(
        learner_settings(s),
        sample,
        flops=(6 if learner.refit else 16) * s.iterations * rows * width * s.hidden,
        memory=size + 12 * live_rows * s.hidden + 240 * width * s.hidden,
    )


def extractor_of(s: FeaturesSettings) -> Extractor:
    if s.learner == "pixels":
        return Extractor.of(FeaturesSettings(learner="pixels", grayscale=s.grayscale, flip=s.flip))
    own = s.extract_normalise == "same"
    return Extractor.of(s, normalise=s.normalise if own else s.extract_normalise)


def filter_images(s: FeaturesSettings, learnt: dict[str, Any], most: int = 400) -> np.ndarray:
    """The first filters as images. PCA's coordinates are not pixels, so it is undone for them."""
    kernel = learnt["weights"]["kernel"][:, :most]
    if s.whiten == "pca":
        axes = learnt["weights"]["whitening"]
        kernel = axes / np.linalg.norm(axes, axis=0) @ kernel
    return kernel.T.reshape(-1, *learnt["shown"].shape[1:])
