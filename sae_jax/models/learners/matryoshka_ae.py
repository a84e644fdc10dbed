"""The Matryoshka autoencoder."""

import dataclasses

import jax
import jax.numpy as jnp

from sae_jax.kernels.sparse_codes import SparseCodes, decode_sparse, gather_units, unit_sums
from sae_jax.kernels.sparse_products import reordered
from sae_jax.models.autoencoder import Params, squared_error
from sae_jax.models.learner import LearnerState
from sae_jax.models.learners.batch_topk_ae import BatchTopKAutoencoder
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import Terms
from sae_jax.settings import setting

_FIRING_DECAY = 0.97


@dataclasses.dataclass(frozen=True)
class MatryoshkaAutoencoder(BatchTopKAutoencoder):
    """BatchTopK, in which the first m units must also rebuild x alone, for each nested size m:

        sum_m mean(|h[:m] D[:m] + c - x|^2) / 2

    Early units thus keep general features, which later ones cannot absorb. Units are ordered by how
    often they have lately fired, so a rare feature cannot hold an early place. See Bussmann et al.,
    "Learning multi-level features with Matryoshka sparse autoencoders" (2025).
    """

    prefixes: tuple[float, ...] = setting(
        (0.03125, 0.125, 0.5), "The nested dictionaries, as shares of all units.", above=0, below=1
    )

    @property
    def decodings(self) -> int:
        return 1 + len(self.prefixes)

    def start(self, params: Params) -> LearnerState:
        return super().start(params) | {"firings": jnp.linspace(1e-3, 0, self.hidden)}

    def select(
        self, params: Params, state: LearnerState, x: jax.Array
    ) -> tuple[SparseCodes, Terms, LearnerState]:
        codes, penalties, state = super().select(params, state, x)
        counts = unit_sums(codes._replace(values=codes.live.astype(x.dtype)), self.hidden)
        firings = _FIRING_DECAY * state["firings"] + (1 - _FIRING_DECAY) * counts
        return codes, penalties, state | {"firings": firings}

    def extra_losses(
        self, decoder: Layer, state: LearnerState, codes: SparseCodes, y: jax.Array
    ) -> Terms:
        rates, terms = jnp.sort(state["firings"]), {}
        for size in sorted({max(1, round(share * self.hidden)) for share in self.prefixes}):
            prefix = codes.where(gather_units(codes, state["firings"]) >= rates[-size])
            reconstruction = decode_sparse(prefix, decoder["kernel"]) + decoder["bias"]
            terms[f"first_{size}"] = squared_error(reconstruction, y)
        return terms

    def finish(self, params: Params, state: LearnerState) -> Params:
        """Sort the units by how often they fire, so that each nested dictionary is a prefix."""
        params, order = super().finish(params, state), jnp.argsort(-state["firings"])
        encoder = {name: reordered(part.T, order).T for name, part in params["encoder"].items()}
        decoder = dict(params["decoder"])
        if not self.tied:
            decoder["kernel"] = reordered(decoder["kernel"], order)
        return params | {"encoder": encoder, "decoder": decoder}


LEARNER = MatryoshkaAutoencoder
