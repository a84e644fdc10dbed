"""An autoencoder with Hoyer's sparsity penalty.

sae-jax features --plugin=experiments/plugins/hoyer.py --learner=hoyer --scan=spread=0.1,0.3
"""

import jax
import jax.numpy as jnp

import sae_jax


class Hoyer(sae_jax.Learner):
    """mean(|x_hat - x|^2 / 2 + spread |h|_1^2 / |h|_2^2), for ReLU codes h.

    The ratio counts a code's active units and ignores its scale, so unlike L1 it shrinks nothing.
    See Hoyer, "Non-negative matrix factorization with sparseness constraints" (2004).
    """

    spread: float = sae_jax.setting(0.1, "Weight of Hoyer's penalty.", traced=True, at_least=0)

    def loss(self, params: dict, key: jax.Array, x: jax.Array) -> dict[str, jax.Array]:
        codes = self.encode(params, x)
        errors = jnp.sum((self.decode(params, codes) - x) ** 2, axis=1) / 2
        active = codes.sum(axis=1) ** 2 / (jnp.sum(codes**2, axis=1) + 1e-2)
        return {"reconstruction": errors.mean(), "sparsity": self.spread * active.mean()}
