"""A control with no learning."""

import dataclasses

import jax

from sae_jax.models.autoencoder import Params
from sae_jax.models.dictionary import filters_only, noisy_rows, unit_columns
from sae_jax.models.learner import Learner


@dataclasses.dataclass(frozen=True)
class RandomPatches(Learner):
    """h = relu(x W), with rows of the data, at unit length, as filters.

    See Coates and Ng, "The importance of encoding versus training" (2011).
    """

    solvers = ()
    decodes = False

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        return filters_only(unit_columns(noisy_rows(key, x, self.hidden)))


LEARNER = RandomPatches
