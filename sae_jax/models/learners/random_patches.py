"""No learning: the filters are patches, scaled to unit length."""

import jax

from sae_jax.models.dictionary import filters_only, some_patches, unit_columns
from sae_jax.models.learners import Learner

LEARNER = Learner(
    lambda s, key, patches: filters_only(unit_columns(some_patches(key, patches, s.hidden))),
    lambda _, drive: jax.nn.relu(drive),
)
