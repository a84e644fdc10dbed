"""The Matryoshka autoencoder."""

import dataclasses

import jax

from sae_jax.models.autoencoder import Params, squared_error
from sae_jax.models.learner import State
from sae_jax.models.learners.batch_topk_ae import BatchTopKAutoencoder
from sae_jax.optimize.process import Terms
from sae_jax.settings import setting


@dataclasses.dataclass(frozen=True)
class MatryoshkaAutoencoder(BatchTopKAutoencoder):
    """BatchTopK, in which the first m units must also rebuild x alone, for each nested size m:

        sum_m mean(|h[:m] D[:m] + c - x|^2) / 2

    Early units thus keep general features, which later ones cannot absorb. See Bussmann et al.,
    "Learning multi-level features with Matryoshka sparse autoencoders" (2025).
    """

    prefixes: tuple[float, ...] = setting(
        (0.0625, 0.25), "The nested dictionaries, as shares of all units.", above=0, below=1
    )

    def step(
        self, params: Params, state: State, key: jax.Array, x: jax.Array
    ) -> tuple[Terms, State]:
        codes, state = self.select(params, state, x)
        terms, state = self.fit(params, state, key, x, codes)
        for size in sorted({max(1, round(share * self.hidden)) for share in self.prefixes}):
            rebuilt = self.rebuild(params, codes.where(codes.units < size))
            terms[f"first_{size}"] = squared_error(rebuilt, x)
        return terms, state


LEARNER = MatryoshkaAutoencoder
