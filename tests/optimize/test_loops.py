import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sae_jax import check_gradient
from sae_jax.ops.random import keys
from sae_jax.optimize import lbfgs, minibatch, optimizers
from sae_jax.optimize.process import ROUND_FLOPS, Status, recorded

OK, DIVERGED = Status.OK, Status.DIVERGED


def from_zero(loss):
    return minibatch.stateless(lambda _: jnp.zeros(()), loss)


def test_lbfgs_solves_rosenbrock_and_never_goes_up():
    def rosenbrock(p):
        return {"valley": 100 * (p["y"] - p["x"] ** 2) ** 2, "slope": (1 - p["x"]) ** 2}

    fit = lbfgs.minimise(rosenbrock, lambda: {"x": -jnp.ones(()), "y": jnp.ones(())}, 200).run()
    np.testing.assert_allclose([*fit.params.values()], 1, atol=1e-3)
    history = recorded(fit.history)
    losses, parts = history["loss"], history["valley"] + history["slope"]
    assert (np.diff(losses[np.isfinite(losses)]) <= 0).all()
    known = np.isfinite(parts)
    assert known.sum() > 2
    np.testing.assert_allclose(parts[known], losses[known], atol=1e-5)


def test_lbfgs_keeps_the_best_point_and_fails_one_trial_alone():
    def solve(wall):
        def loss(x):
            return {"loss": jnp.where(x[0] < wall, jnp.sum((x - 3) ** 2), jnp.nan)}

        return lbfgs.minimise(loss, lambda: jnp.zeros(1), 30).run()

    fits = jax.jit(jax.vmap(solve))(jnp.array([9.0, 2.0, -1.0]))
    assert fits.status.tolist() == [OK, OK, DIVERGED]
    free, walled, broken = fits.params[:, 0]
    assert (free, broken) == (pytest.approx(3), 0)
    assert 0 < walled < 2


@pytest.mark.parametrize(("examples", "batch", "steps"), [(40, 8, 15), (41, 8, 13), (74, 2, 74)])
def test_rounds_of_any_length_give_plain_sgd(examples, batch, steps, rng):
    x, key = jnp.asarray(rng.normal(size=examples)), keys(0)[1]
    stream = minibatch.IndexStream(examples, batch)
    expected = 0.0
    for rows in np.asarray(stream.rows(jax.random.split(key)[1], jnp.arange(steps))):
        expected -= 0.1 * 2 * (expected - np.asarray(x)[rows].mean())
    for flops in (1, ROUND_FLOPS / 3, ROUND_FLOPS / 20):
        process = minibatch.minimise(
            from_zero(lambda w, _, rows: {"loss": jnp.mean((w - x[rows[0]]) ** 2)}),
            optax.sgd(0.1),
            minibatch.Schedule((stream,), steps, flops),
            keys(0),
        )
        assert jax.jit(process.run)().params == pytest.approx(expected, abs=1e-6)


def climb(rate, **options):
    schedule = minibatch.Schedule((minibatch.IndexStream(4, 4),), 10, 1)
    return minibatch.minimise(
        from_zero(lambda w, *_: {"loss": (w - 10) ** 2}),
        optax.sgd(rate),
        schedule,
        keys(0),
        **options,
    ).run()


def test_the_best_epoch_is_kept():
    fit = climb(0.1, score=lambda w: -jnp.abs(w - 5))
    assert (fit.epoch, fit.params) == (3, pytest.approx(10 - 10 * 0.8**3))


def test_training_can_end_at_a_share_of_its_schedule():
    ends = jax.vmap(lambda until: climb(0.1, budget=minibatch.TrainingBudget(until)).params)(
        jnp.array([0.3, 1.0])
    )
    np.testing.assert_allclose(ends, 10 - 10 * 0.8 ** np.array([3, 10]), rtol=1e-5)


def test_a_state_follows_the_steps_and_each_term_has_a_fine_curve():
    def step(w, count, *_):
        return {"count": count / 100, "square": w**2}, count + 1

    problem = minibatch.TrainingProblem(
        lambda _: (jnp.ones(()), jnp.zeros(())), step, lambda _, n: n
    )
    schedule = minibatch.Schedule((minibatch.IndexStream(90, 1),), 200, 1)
    fit = minibatch.minimise(problem, optax.sgd(0.0), schedule, keys(0)).run()
    ends = np.asarray(fit.history["step"])
    assert (fit.params, ends[-1]) == (200, 200)
    assert len(ends) > 25
    np.testing.assert_allclose(
        fit.history["count"], (np.r_[0, ends[:-1]] + ends - 1) / 200, rtol=1e-5
    )
    np.testing.assert_allclose(fit.history["loss"], fit.history["count"] + 1)


def test_a_padded_stream_draws_every_real_row_equally_and_no_other():
    rows = minibatch.IndexStream(50, 7, jnp.int32(21)).rows(keys(0)[1], jnp.arange(12))
    assert np.bincount(rows.ravel()).tolist() == [4] * 21


def test_divergence_is_marked_for_that_trial_alone():
    fits = jax.vmap(climb)(jnp.array([0.1, 3.0, 1e30]))
    assert fits.status.tolist() == [OK, DIVERGED, DIVERGED]
    assert np.isfinite(fits.params).all()


def test_the_gradient_check_notices_a_wrong_gradient():
    assert check_gradient(lambda w: jnp.sum(w * jax.lax.stop_gradient(w)), jnp.ones(3)) > 0.1


def test_row_adam_is_adam_on_each_rows_mean_square(rng):
    ours, gradients = optimizers.row_adam(0.1, 0.6, 0.9), np.float32(rng.normal(size=(3, 4, 6)))
    state, mean, square = ours.init({"w": gradients[0], "b": gradients[0, 0]}), 0, 0
    adam = optax.adam(0.1, 0.6, 0.9)
    plain = adam.init(gradients[0, 0])
    for step, gradient in enumerate(gradients, 1):
        updates, state = ours.update({"w": gradient, "b": gradient[0]}, state)
        mean = 0.6 * mean + 0.4 * gradient
        square = 0.9 * square + 0.1 * np.mean(gradient**2, axis=1, keepdims=True)
        expected = -0.1 * mean / (1 - 0.6**step) / np.sqrt(square / (1 - 0.9**step))
        np.testing.assert_allclose(updates["w"], expected, rtol=1e-4)
        expected, plain = adam.update(gradient[0], plain)
        np.testing.assert_allclose(updates["b"], expected, rtol=1e-4)


@pytest.mark.parametrize(("bar", "checks"), [(-100.0, 10), (0.5, 4)])
def test_a_model_under_the_bar_stops_once_its_later_half_brings_no_gain(bar, checks):
    # The weight is 2 and then 3.6, and goes on towards 10.
    fit = climb(0.1, score=lambda w: -jnp.abs(w - 3.6), budget=minibatch.TrainingBudget(bar=bar))
    assert np.isfinite(fit.history["score"]).sum() == checks
    assert fit.params == pytest.approx(3.6)
