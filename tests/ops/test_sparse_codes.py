"""Both forms of each sparse product, against NumPy and against dense autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sae_jax.ops import sparse_codes


@pytest.fixture(params=[True, False], ids=["cpu", "accelerator"], autouse=True)
def form(request, monkeypatch):
    monkeypatch.setattr(sparse_codes, "on_cpu", lambda: request.param)
    monkeypatch.setattr(sparse_codes, "_FEWEST_HALVED", 16)


def top(scores, count):
    cut = np.sort(scores, axis=1)[:, -min(count, scores.shape[1]), None]
    return (scores >= cut) & (scores > 0)


@pytest.mark.parametrize(("hidden", "slots"), [(301, 13), (5, 64)])
def test_the_largest_are_those_of_a_full_sort(rng, hidden, slots):
    scores = rng.normal(size=(21, hidden)).astype(np.float32) - np.arange(21)[:, None] / 8
    find = jax.jit(lambda count: sparse_codes.largest(scores, slots, count).dense(hidden))
    for count in (1, 4, 13):
        np.testing.assert_allclose(find(count), scores * top(scores, count), rtol=1e-6)


def test_values_and_gradients_are_those_of_dense_codes(rng):
    shapes = (19, 7), (50, 7), (50,), (50, 7)
    x, filters, bias, _ = given = [jnp.float32(rng.normal(size=s)) for s in shapes]
    kept = top(np.asarray(x @ filters.T + bias), 11) & (np.arange(50) % 3 > 0)

    def sparse(x, filters, bias, directions):
        chosen = sparse_codes.largest(x @ filters.T + bias, 20, 11)
        codes = chosen._replace(values=sparse_codes.as_drive(chosen, x, filters, bias))
        return jnp.sin(sparse_codes.combine(codes.where(codes.units % 3 > 0), directions)).sum()

    def dense(x, filters, bias, directions):
        return jnp.sin((kept * (x @ filters.T + bias)) @ directions).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, range(4)))(*given) for f in (sparse, dense))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-4), found, expected)
