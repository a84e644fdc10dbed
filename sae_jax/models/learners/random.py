"""A control: the sparse autoencoder's encoder, never trained."""

import jax

from sae_jax.models.learners import Learner, sparse_ae

LEARNER = Learner(
    lambda s, key, patches: {"encoder": sparse_ae.init(s, key, patches)["encoder"]},
    lambda _, drive: jax.nn.sigmoid(drive),
    settings=("rho",),
)
