"""The stages from images and filters to feature matrices."""

import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from sae_jax.data import UNLABELLED
from sae_jax.engine import matrix
from sae_jax.engine.journal import Journal, resumable_stage
from sae_jax.engine.tasks import Cost, Task, given
from sae_jax.models.extraction import Extraction, Extractor
from sae_jax.ops.compiler import compile_program, on_cpu
from sae_jax.ops.packing import pack
from sae_jax.ops.scaling import Scaling, fit_scaling
from sae_jax.studies.features import classifier
from sae_jax.studies.features.classifier import Labelled
from sae_jax.studies.features.samples import Learnt
from sae_jax.studies.holdout import Part

_SCALING_VALUES, _FEWEST_SCALING_ROWS = 2**25, 1024


@resumable_stage
def extract(
    extractor: Extractor, journal: Journal, images: np.ndarray, scaling: Scaling, *learnt: Learnt
) -> jax.Array:
    extraction = Extraction(extractor, scaling, [layer.filters for layer in learnt])
    shape = len(images), extractor.width(images.shape[1:])
    return matrix.fill(
        shape, jnp.result_type(float), lambda n: extraction.blocks(images[n:]), journal
    )


@compile_program
def _packed(columns: Scaling, features: jax.Array | np.ndarray) -> jax.Array:
    return pack(columns.traced(jnp.asarray(features)))


@resumable_stage
def extract_training(
    extractor: Extractor,
    journal: Journal,
    part: Part,
    first: jax.Array,
    scaling: Scaling,
    *learnt: Learnt,
) -> Labelled:
    """Standardised as the `first` rows suggest, and only then rounded, so offsets cost no bits."""
    extraction = Extraction(extractor, scaling, [layer.filters for layer in learnt])
    known = part.train.y != UNLABELLED
    train, columns = (
        part.train if known.all() else part.train[known],
        fit_scaling(np.asarray(first)),
    )
    size, placed = extraction.batch_size(train.x.shape[1:]), jax.device_put(columns)
    held = np.asarray(first) if on_cpu() else first

    def blocks_from(row: int) -> Iterable[jax.Array | np.ndarray]:
        done = (held[start : start + size] for start in range(row, len(first), size))
        rest = extraction.blocks(train.x[max(row, len(first)) :])
        return (_packed(placed, block) for block in itertools.chain(done, rest))

    dtype = jax.eval_shape(pack, first).dtype
    x = matrix.fill((len(train), first.shape[1]), dtype, blocks_from, journal)
    return classifier.labelled(x, train.y, train.groups, columns)


def training_task(
    extractor: Extractor, part: Part, flops: float, *inputs: Task[object]
) -> Task[Labelled]:
    """`inputs` are the pixels' scaling and the layers, and `flops` is for one image."""
    known = np.flatnonzero(part.train.y != UNLABELLED)
    width = extractor.width(part.train.x.shape[1:])
    first = known[: max(_FEWEST_SCALING_ROWS, _SCALING_VALUES // width)]
    is_prefix = first[-1] == len(first) - 1
    images = part.train.x[: len(first)] if is_prefix else part.train.x[first]
    cost = Cost(len(first) * flops, 6 * len(first) * width)
    source = given(f"{len(first)} labelled images of {part.name}", images)
    start = extract(extractor, source, *inputs, cost=cost)
    cost = cost._replace(flops=(len(known) - len(first)) * flops + 200 * len(known) * width)
    return extract_training(extractor, part.task, start, *inputs, cost=cost)
