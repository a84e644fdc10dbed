"""Both forms of each sparse product, against NumPy and against dense autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sae_jax.kernels import dense, sparse_codes, sparse_products


@pytest.fixture(params=[True, False], ids=["cpu", "accelerator"], autouse=True)
def form(request, monkeypatch):
    """Asking for a precision keeps an accelerator's operands from being rounded."""
    for module in (sparse_products, dense):
        monkeypatch.setattr(module, "on_cpu", lambda: request.param)
    with jax.default_matmul_precision("highest"):
        yield


def largest_of_bias(bias, slots, count):
    x, filters = np.zeros((3, 1), "f4"), np.zeros((100, 1), "f4")
    codes = jax.jit(lambda *given: sparse_codes.largest(*given, slots, count).dense(100))
    return np.asarray(codes(x, filters, bias))


def top(scores, count):
    cut = np.sort(scores, axis=1)[:, -min(count, scores.shape[1]), None]
    return (scores >= cut) & (scores > 0)


@pytest.mark.parametrize(("hidden", "slots"), [(301, 13), (5, 64), (1500, 16), (9000, 16)])
def test_the_largest_are_those_of_a_full_sort(rng, hidden, slots):
    products = np.float32(rng.normal(size=(21, hidden)) - np.arange(21)[:, None] / 4)
    scores = products + (bias := np.float32(rng.normal(size=hidden)))

    @jax.jit
    def find(count):
        cut = sparse_codes.kth_largest(scores[None], min(slots, hidden), count)[0]
        return sparse_codes.largest(jnp.eye(21), products.T, bias, slots, count).dense(hidden), cut

    for count in (1, 4, 13):
        codes, cut = find(count)
        np.testing.assert_allclose(codes, scores * top(scores, count), rtol=1e-6)
        np.testing.assert_array_equal(cut[:, 0], np.sort(scores)[:, -min(count, hidden)])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_score_that_is_not_a_number_reaches_the_codes(sign):
    bias = np.linspace(1, 2, 100, dtype="f4")
    bias[37] = np.copysign(np.nan, sign)
    assert not np.isfinite(largest_of_bias(bias, 8, 4)[:, 37]).any()


def test_equal_scores_each_take_a_slot():
    bias = jnp.array([2.0, 0.0, 2.0, 2.0, 1.0] * 20)
    np.testing.assert_array_equal(largest_of_bias(bias, 128, 99), np.tile(bias, (3, 1)))


@pytest.mark.parametrize("width", [7, 37, 96])
def test_unit_rows_have_the_value_and_gradient_of_plain_division(rng, width):
    rows, weights = jnp.float32(rng.normal(size=(2, 5, width)))

    def plain(rows):
        return rows / jnp.linalg.norm(rows, axis=1, keepdims=True) * jnp.exp(rows[0, 0])

    def fused(rows):
        return dense.amplified(dense.unit_rows(rows), rows[0, 0])

    found, expected = (
        jax.jit(jax.value_and_grad(lambda r, f=f: jnp.sum(weights * f(r))))(rows)
        for f in (fused, plain)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_values_and_gradients_are_those_of_dense_codes(rng):
    shapes = (19, 7), (50, 7), (50,), (50, 7)
    x, filters, bias, _ = given = [jnp.float32(rng.normal(size=s)) for s in shapes]
    kept = top(np.asarray(x @ filters.T + bias), 11) & (np.arange(50) % 3 > 0)

    def sparse(x, filters, bias, directions):
        codes = sparse_codes.largest(x, filters, bias, 20, 11)
        return jnp.sin(
            sparse_codes.decode_sparse(codes.where(codes.units % 3 > 0), directions)
        ).sum()

    def plain(x, filters, bias, directions):
        return jnp.sin((kept * (x @ filters.T + bias)) @ directions).sum()

    found, expected = (jax.jit(jax.value_and_grad(f, range(4)))(*given) for f in (sparse, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-4), found, expected)


@pytest.mark.parametrize("form", [False], indirect=True)
@jax.default_matmul_precision(None)
def test_a_gpus_rounded_step_is_within_its_precision_of_the_exact_one(rng, monkeypatch):
    x, filters = np.float32(rng.normal(size=(64, 20))), np.float32(rng.normal(size=(90, 20)))
    units = rng.random((64, 90)).argsort(axis=1)[:, :6]
    values, live = np.float32(rng.normal(size=units.shape)), rng.random(units.shape) < 0.8
    codes = np.zeros((64, 90))
    np.put_along_axis(codes, units, values * live, axis=1)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    entries = values, units, live
    found = sparse_products.product(*entries, filters)
    assert 1e-4 < np.abs(found - codes @ filters).max() < 0.05
    np.testing.assert_allclose(
        sparse_products.transposed_product(*entries, x, 90), codes.T @ x, atol=0.05
    )
    np.testing.assert_allclose(sparse_products.column_sums(*entries, 90), codes.sum(0), atol=1e-5)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(
            sparse_products.product(*entries, filters), codes @ filters, atol=1e-5
        )
