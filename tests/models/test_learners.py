import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.cluster import KMeans

from sae_jax import Learner, UsageError
from sae_jax.kernels.sparse_products import best_units
from sae_jax.models import ladder, learning, networks
from sae_jax.models.learners import LEARNERS, learner_named
from sae_jax.ops.random import keys
from sae_jax.settings import ComponentConfig
from sae_jax.studies.features.filters import layer_learner_config
from sae_jax.studies.features.resolve import resolve_learner
from sae_jax.studies.features.settings import FeaturesSettings


@pytest.fixture
def patches(rng):
    """Each is one of six atoms, plus noise."""
    atoms = rng.normal(size=(6, 16))
    return np.float32(atoms[rng.integers(6, size=600)] + 0.2 * rng.normal(size=(600, 16)))


def config(name, **changes):
    values = {"learner": name, "hidden": 12, "rho": 0.1, "l1": 0.3, "active": 2}
    return layer_learner_config(resolve_learner(FeaturesSettings.of(values | changes)))


@pytest.mark.parametrize("name", [name for name in LEARNERS.names if LEARNERS[name].solvers])
@pytest.mark.slow
def test_every_learner_finds_planted_atoms(name, patches):
    @jax.jit
    def learn(c, patches):
        return learning.code_metrics(c, learning.learn(c, patches).run().params, patches)

    assert 0.75 < learn(config(name, iterations=1000), patches).explained_variance < 1


def test_kmeans_takes_the_steps_of_scikit_learn(patches):
    kmeans, start = LEARNERS["kmeans"](hidden=5), patches[:5]
    params = {"encoder": {"kernel": start.T, "bias": -0.5 * (start**2).sum(axis=1)}}
    refit = jax.jit(kmeans.refit)
    once, _ = refit(params, patches)
    peer = KMeans(5, init=start, max_iter=1).fit(patches)
    np.testing.assert_allclose(once["encoder"]["kernel"].T, peer.cluster_centers_, atol=1e-4)
    cost = refit(once, patches)[1]["reconstruction"]
    assert cost == pytest.approx(peer.inertia_ / 1200, rel=1e-3)


@pytest.mark.parametrize("hidden", [1, 32, 75])
@pytest.mark.parametrize("score", [jnp.positive, jnp.abs])
def test_the_best_unit_is_numpys(score, hidden, patches, rng):
    encoder = {"kernel": rng.normal(size=(16, hidden)), "bias": rng.normal(size=hidden) - 9}
    units, preactivations = jax.jit(best_units, static_argnums=0)(score, patches, *encoder.values())
    expected = patches @ encoder["kernel"] + encoder["bias"]
    np.testing.assert_array_equal(units, np.argmax(score(expected), axis=1))
    np.testing.assert_allclose(preactivations, expected[np.arange(600), units], atol=1e-4)


def test_a_dead_unit_is_counted(patches):
    c = config("sparse_ae")
    params = jax.tree.map(np.array, jax.jit(c.learner.build().init)(keys(0)[0], patches))
    params["encoder"]["bias"][:2] = -30
    assert jax.jit(learning.code_metrics)(c, params, patches).dead_units == 2


def test_both_measures_count_each_row_once_when_the_last_block_is_partial(
    patches, rng, monkeypatch
):
    monkeypatch.setattr(learning, "block_rows", lambda _: 256)
    c, kernel = config("random_patches"), np.float32(rng.normal(size=(16, 12)) / 4)
    params = {"encoder": {"kernel": kernel, "bias": np.zeros(12, np.float32)}}
    codes, scale = np.maximum(patches @ kernel, 0), np.linspace(1, 2, 16)
    rebuilt = codes @ kernel.T

    stats = jax.jit(functools.partial(learning.feature_stats, c.learner.build()))(
        params, patches, patches, scale
    )
    errors = np.mean((rebuilt - patches) ** 2, axis=0)
    assert stats.fvu == pytest.approx(scale**2 @ errors / (scale**2 @ patches.var(0)), rel=1e-4)
    np.testing.assert_allclose(stats.density, np.mean(codes > 0, axis=0), rtol=1e-5)
    strongest = -np.sort(-codes.T)[:, : learning.PEAKS_PER_UNIT]
    np.testing.assert_allclose(stats.peaks, strongest, atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(codes.T, stats.peak_rows, 1), strongest, 1e-5)

    found = jax.jit(learning.code_metrics)(c, params, patches)
    _, (error,), *_ = np.linalg.lstsq(rebuilt.reshape(-1, 1), patches.ravel())
    active = np.sum(codes > codes.max(axis=1).mean() / 10) / 600
    np.testing.assert_allclose(found[:3], [error / 1200, codes.mean(), active], rtol=1e-3)


def test_the_exported_ladder_is_its_clean_encoder(patches, rng):
    network, key = ladder.Ladder((16, 8, 7, 3)), keys(0)[0]
    params = jax.jit(network.init)(key, patches, key, 0.0)["params"]
    params = jax.tree.map(lambda p: np.asarray(p) + 0.3 * rng.normal(size=p.shape), params)
    logits, _ = jax.jit(network.apply)({"params": params}, patches, key, 0.0)
    exported = jax.jit(lambda p, x: networks.forward(ladder.to_layers(p, x), "relu", x))
    np.testing.assert_allclose(exported(params, patches), logits, atol=1e-4)


def test_penalties_are_the_gradient_of_their_sums(rng):
    layer = {"kernel": rng.normal(size=(3, 2)), "bias": rng.normal(size=2)}
    expected = jax.grad(lambda p: 0.1 * abs(p["kernel"]).sum() + 0.2 * (p["kernel"] ** 2).sum())
    found, _ = networks.penalties(0.1, 0.2).update(jax.tree.map(np.zeros_like, layer), (), layer)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected(layer))


def _to_targets(learner):
    descent = learning.MinibatchConfig(
        batch_size=64, optimizer="adam", learning_rate=0.01, beta1=0.6, beta2=0.9
    )
    return learning.LearnerConfig(learner=learner, seed=0, iterations=400, minibatch=descent)


@dataclasses.dataclass(frozen=True)
class _OwnLoss(Learner):
    def loss(self, params, key, x, y=None):
        return {"absolute": jnp.abs(self.decode(params, self.encode(params, x)) - y).sum(1).mean()}


@dataclasses.dataclass(frozen=True)
class _Plain(Learner):
    pass


@pytest.mark.parametrize("kind", ["topk_ae", "jumprelu_ae", _OwnLoss, _Plain])
def test_a_learner_predicts_targets_that_no_linear_map_gives(kind, rng):
    x = np.float32(rng.normal(size=(2000, 6)))
    y = np.abs(x[:, :3]) - np.abs(x[:, :3]).mean(axis=0)
    if isinstance(kind, str):
        learner = learner_named(kind, 24, {"active": 6, "tied": False}, target_width=3)
    else:
        learner = ComponentConfig(
            name="own", code="", kind=kind, fixed=(("hidden", 24), ("target_width", 3)), varied={}
        )
    params = jax.jit(lambda c: learning.learn(c, jnp.array(x), jnp.array(y)).run().params)(
        _to_targets(learner)
    )
    predicted = learner.build().decode(params, learner.build().encode(params, x))
    assert np.mean((predicted - y) ** 2) < 0.1 * y.var()


@pytest.mark.parametrize("name", ["sparse_ae", "kmeans", "topk_ae"])
def test_a_learner_that_can_only_rebuild_its_rows_refuses_targets(name, patches):
    with pytest.raises(UsageError, match="cannot predict targets"):
        learning.learn(_to_targets(learner_named(name, 8, {}, target_width=16)), patches, patches)
