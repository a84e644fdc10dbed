"""Each sparse learner's step against its equation, written densely in NumPy."""

import jax
import numpy as np
import pytest

from sae_jax.models.learners import learner_named
from sae_jax.ops.random import keys

ROWS, HIDDEN, ACTIVE = 40, 48, 6
KEY = keys(0)[0]


@pytest.fixture
def x(rng):
    return rng.normal(size=(ROWS, 10)).astype(np.float32)


def started(name, x, target_width=None, **settings):
    settings = {"active": ACTIVE, "tied": False, **settings}
    learner = learner_named(name, HIDDEN, settings, target_width).build()
    params = jax.jit(lambda x: learner.constrain(learner.init(KEY, x)))(x)
    return learner, jax.tree.map(np.array, params)


def preactivation(params, x):
    return x @ params["encoder"]["kernel"] + params["encoder"]["bias"]


def error(params, codes, x):
    rebuilt = codes @ params["decoder"]["kernel"][: codes.shape[1]] + params["decoder"]["bias"]
    return pytest.approx(np.sum((rebuilt - x) ** 2) / (2 * len(x)), rel=1e-4)


def step(learner, params, x):
    return jax.jit(learner.step)(params, learner.start(params), KEY, x)


def test_topk_keeps_the_largest_of_each_row(x):
    learner, params = started("topk_ae", x)
    z = preactivation(params, x)
    codes = z * (z >= np.sort(z)[:, -ACTIVE, None])
    assert step(learner, params, x)[0]["reconstruction"] == error(params, codes, x)
    np.testing.assert_allclose(jax.jit(learner.encode)(params, x), codes, atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(params["decoder"]["kernel"], axis=1), 1, rtol=1e-5)


def test_matryoshka_keeps_the_largest_of_the_batch_and_scores_each_prefix(x):
    learner, params = started("matryoshka_ae", x, prefixes=(0.25, 0.5))
    z = preactivation(params, x)
    codes = z * (z >= np.sort(z, axis=None)[-ACTIVE * ROWS])
    terms, state = step(learner, params, x)
    for name, size in (("reconstruction", HIDDEN), ("first_12", 12), ("first_24", 24)):
        assert terms[name] == error(params, codes[:, :size], x)
    # Its threshold, after one batch, must give that batch the same codes.
    found = jax.jit(learner.encode)(learner.finish(params, state), x)
    assert np.sum(np.abs(np.sort(found) - np.sort(codes)).max(axis=1) > 1e-4) <= 1


def test_matryoshkas_prefixes_are_the_units_that_fire_most_and_are_saved_first(x, rng):
    learner, params = started("matryoshka_ae", x, prefixes=(0.25,))
    state = learner.start(params) | {"firings": np.float32(1e4 * rng.permutation(HIDDEN))}
    terms, state = jax.jit(learner.step)(params, state, KEY, x)
    z, order = preactivation(params, x), np.argsort(-state["firings"])
    codes = z * (z >= np.sort(z, axis=None)[-ACTIVE * ROWS])
    saved = learner.finish(params, state)
    np.testing.assert_allclose(preactivation(saved, x), z[:, order], atol=1e-5)
    assert terms["first_12"] == error(saved, codes[:, order[:12]], x)


@pytest.mark.parametrize(("progress", "k"), [(0.0, 18), (0.4, 12), (0.8, 6)])
def test_k_falls_to_active_while_training(x, progress, k):
    learner, params = started("topk_ae", x, k_anneal=3.0)
    z, state = preactivation(params, x), learner.start(params) | {"progress": progress}
    terms, _ = jax.jit(learner.step)(params, state, KEY, x)
    assert terms["reconstruction"] == error(params, z.clip(0) * (z >= np.sort(z)[:, -k, None]), x)


def test_a_threshold_forgets_the_cuts_of_its_start_as_topk(x):
    learner, params = started("batch_topk_ae", x)
    state = learner.start(params) | {"cut": np.float32(1e-6), "progress": 0.899}
    saved = learner.finish(params, jax.jit(learner.step)(params, state, KEY, x)[1])
    assert np.count_nonzero(jax.jit(learner.encode)(saved, x)) == pytest.approx(
        ROWS * ACTIVE, abs=1
    )


@pytest.mark.parametrize("name", ["topk_ae", "batch_topk_ae", "matryoshka_ae", "l1_ae"])
def test_a_step_predicts_targets_of_another_width(x, rng, name):
    y = np.float32(rng.normal(size=(ROWS, 4)))
    learner, params = started(name, x, target_width=4)
    terms, state = jax.jit(learner.step)(params, learner.start(params), KEY, x, y)
    saved = learner.finish(params, state)
    assert terms["reconstruction"] == error(saved, np.asarray(jax.jit(learner.encode)(saved, x)), y)


def test_jumprelu_has_the_straight_through_gradient_of_the_paper(x):
    learner, params = started("jumprelu_ae", x)
    params["encoder"]["threshold"] *= 0.9 * np.quantile(
        preactivation(params, x), 1 - ACTIVE / HIDDEN
    )
    z = preactivation(params, x)
    threshold, decoder = params["encoder"]["threshold"], params["decoder"]
    codes, width = z * (z > threshold), 0.4 * threshold.mean()
    excess = np.sum(codes > 0) / ROWS - ACTIVE
    terms, _ = step(learner, params, x)
    assert terms["reconstruction"] == error(params, codes, x)
    assert terms["sparsity"] == pytest.approx(8 * threshold[0] ** 2 * excess**2 / ACTIVE, rel=1e-3)

    by_code = (codes @ decoder["kernel"] + decoder["bias"] - x) @ decoder["kernel"].T
    by_gate = (z * by_code + 16 * threshold[0] ** 2 * excess / ACTIVE) / ROWS
    expected = -np.sum(by_gate * (np.abs(z - threshold) < width / 2), axis=0) / width
    found = jax.jit(jax.grad(lambda p: sum(learner.loss(p, KEY, x).values())))(params)
    np.testing.assert_allclose(found["encoder"]["threshold"], expected, atol=1e-4)


@pytest.mark.parametrize(("shift", "direction"), [(0.5, 1), (-0.5, -1)])
def test_an_automatic_l1_rises_while_codes_are_too_dense(x, shift, direction):
    learner, params = started("l1_ae", x, l1=None)
    before = learner.start(params)
    params["encoder"]["bias"] += shift
    codes = np.maximum(preactivation(params, x), 0)
    terms, after = jax.jit(learner.step)(params, before, KEY, x)
    assert terms["reconstruction"] == error(params, codes, x)
    assert terms["sparsity"] == pytest.approx(before["l1"] * codes.sum() / ROWS, rel=1e-4)
    assert np.sign(after["l1"] - before["l1"]) == direction


def test_revival_moves_the_dead_units_and_no_others(x):
    learner, params = started("topk_ae", x, revival=1.0)
    params["encoder"]["bias"][:3] = -100
    state = {"silence": np.where(np.arange(HIDDEN) < 3, 1e6, 0).astype(np.float32)}
    gradient = jax.jit(jax.grad(lambda p: learner.step(p, state, KEY, x)[0]["revival"]))(params)
    moved = np.abs(gradient["encoder"]["kernel"]).sum(axis=0) > 0
    np.testing.assert_array_equal(moved, np.arange(HIDDEN) < 3)


@pytest.mark.parametrize("name", ["batch_topk_ae", "matryoshka_ae", "jumprelu_ae"])
def test_a_threshold_learner_starts_as_topk(x, name):
    learner, params = started(name, x)
    params["encoder"]["bias"] += 10  # Every row then has enough positive units.
    z, state = preactivation(params, x), learner.start(params) | {"progress": 0.5}
    weakest = np.sort(z)[:, -ACTIVE, None]
    terms, after = jax.jit(learner.step)(params, state, KEY, x)
    assert terms["reconstruction"] == error(params, z * (z >= weakest), x)
    if name == "jumprelu_ae":
        assert terms["sparsity"] == 0
        found = learner.finish(params, after)["encoder"]["threshold"]
        np.testing.assert_allclose(found, weakest.mean(), rtol=1e-5)


def test_revival_lifts_a_unit_to_the_weakest_code_where_the_residual_is_smaller(x):
    learner, params = started("topk_ae", x, revival=1.0)
    state = {"silence": np.where(np.arange(HIDDEN) == 0, 1e6, 0).astype(np.float32)}
    usage, weakest = np.arange(HIDDEN), np.full(ROWS, 7.0)
    terms, _ = learner.revive(jax.device_put(params), state, KEY, x, 0 * x, usage, weakest)
    assert terms["revival"] == pytest.approx(np.mean((preactivation(params, x)[:, 0] - 7) ** 2) / 2)
