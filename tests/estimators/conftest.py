import jax
import numpy as np
import pytest
from sklearn.datasets import load_digits


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """These fits are tiny, and nearly all their time goes into compiling each new shape."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    jax.clear_caches()  # Other tests must not inherit programs that round differently.


@pytest.fixture(scope="session")
def digits():
    """300 flat 8 x 8 images with values from 0 to 16, and their labels."""
    x, y = load_digits(return_X_y=True)
    return x[:300], y[:300]


@pytest.fixture(scope="session")
def views():
    """300 pairs that share two hidden causes, in columns of unequal units."""
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(300, 2))
    x = causes @ rng.normal(size=(2, 5)) + 0.3 * rng.normal(size=(300, 5))
    y = causes @ rng.normal(size=(2, 3)) + 0.3 * rng.normal(size=(300, 3))
    return x * [1, 10, 100, 0.1, 1] + 50, y * [1, 2, 3] - 7
