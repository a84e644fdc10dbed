"""A one-versus-all linear SVM with the squared hinge, and C by cross-validation.

Each class minimises |w|^2 / 2 + C sum max(0, 1 - y (x w + b))^2, with the bias counted among the
weights. That is the objective of scikit-learn's `LinearSVC`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.ops.blocks import block_rows, sum_blocks
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.spectrum import leading_spectrum
from sae_jax.optimize import lbfgs
from sae_jax.optimize.process import UNRECORDED, Process, Status, select, status_if

PRECONDITIONER_RANK = 1024
_ACTIVE_SHARE = 0.25
"""About how many rows lie inside the margin, and so count toward the Hessian."""
_TOLERANCES = {"searching": 1e-6, "given": 1e-8}
"""On the relative gap in the objective. A search for C needs only the accuracy to settle."""
_MOST_ITERATIONS = 5000
_MOST_FITS = 16
_FEWEST_FITS = 3
_GRID_RATIO = 10**0.5


class Examples(NamedTuple):
    x: jax.Array
    labels: jax.Array
    fold: jax.Array
    """The fold in which each row is held out."""


class Search(NamedTuple):
    """C is `unit * _GRID_RATIO ** place`. The grid grows at whichever end holds the best score."""

    place: jax.Array
    fits: jax.Array
    places: jax.Array
    scores: jax.Array
    best: jax.Array
    weights: jax.Array
    status: jax.Array
    done: jax.Array


class Solution(NamedTuple):
    weights: jax.Array
    """Fitted on all rows."""
    c: jax.Array
    score: jax.Array
    """The held-out accuracy at `c`; unrecorded without folds."""
    status: jax.Array
    tried: dict[str, jax.Array]
    """Each `c` of the search, and its `score`."""


class State(NamedTuple):
    values: jax.Array
    vectors: jax.Array
    solver: lbfgs.State
    search: Search


def decision(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Scores (n, classes) from `weights` (columns + 1, classes), whose last row is the bias."""
    return exact_dot(x, weights[:-1]) + weights[-1]


def _objective(
    data: Examples, classes: int, folds: int, c: jax.Array
) -> Callable[[jax.Array], jax.Array]:
    """The sum of the objectives of one model per fold and a last one on all rows.

    Fitting them as one problem reads the features once per step for all of them, and each block
    gives its gradient while it is still in the cache.
    """

    def with_gradient(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        def part(block: Examples, fresh: jax.Array) -> tuple[jax.Array, ...]:
            signs = jnp.where(block.labels[:, None] == jnp.arange(classes), 1, -1)[:, None]
            model = jnp.arange(folds + 1)
            trains = ((block.fold[:, None] != model) | (model == folds)) & fresh[:, None]
            scores = decision(weights, block.x).reshape(-1, folds + 1, classes)
            slack = jax.nn.relu(1 - signs * scores) * trains[..., None]
            pull = jax.lax.optimization_barrier((signs * slack).reshape(len(slack), -1).T)
            return jnp.sum(slack**2), exact_dot(pull, block.x), pull.sum(axis=1)

        hinge, kernel, bias = sum_blocks(part, data, block_rows(data.x.shape[1]))
        gradient = weights - 2 * c * jnp.vstack([kernel.T, bias])
        return 0.5 * jnp.sum(weights**2) + c * hinge, gradient

    objective = jax.custom_vjp(lambda weights: with_gradient(weights)[0])
    objective.defvjp(with_gradient, lambda gradient, cotangent: (cotangent * gradient,))
    return objective


def _held_out_accuracy(data: Examples, classes: int, folds: int, weights: jax.Array) -> jax.Array:
    guesses = decision(weights, data.x).reshape(-1, folds + 1, classes).argmax(axis=-1)
    held_out = data.fold[:, None] == jnp.arange(folds)
    return jnp.sum(held_out & (guesses[:, :folds] == data.labels[:, None])) / jnp.sum(held_out)


def _record(search: Search, score: jax.Array, weights: jax.Array, status: jax.Array) -> Search:
    better = (search.fits == 0) | (score > search.scores[search.best])
    best, weights, status = select(
        better, (search.fits, weights, status), (search.best, search.weights, search.status)
    )
    places = search.places.at[search.fits].set(search.place)
    fits, low = search.fits + 1, places.min()
    high = places.max(where=places < UNRECORDED, initial=low)
    upward = (fits < _FEWEST_FITS) | (places[best] == high)
    done = (fits == _MOST_FITS) | ~(upward | (places[best] == low))
    scores = search.scores.at[search.fits].set(score)
    place = jnp.where(upward, high + 1, low - 1)
    return Search(place, fits, places, scores, best, weights, status, done)


def fit(data: Examples, classes: int, folds: int, c: ArrayLike | None) -> Process[Solution]:
    """Fit at `c`, or search for the C with the best accuracy over the first `folds` folds."""
    rows, width = data.x.shape
    shape = (width + 1, (folds + 1) * classes)
    tolerance = _TOLERANCES["searching" if c is None else "given"]
    per_round = lbfgs.iterations_per_round(4 * rows * width * max(shape[1], 40))

    def c_at(state: State, place: jax.Array) -> jax.Array:
        return (
            jnp.asarray(c, float) if c is not None else 4 * _GRID_RATIO**place / state.values.sum()
        )

    def precondition(state: State, matrix: jax.Array, power: float) -> jax.Array:
        """Multiply by a power of the Hessian's estimate; L-BFGS works where it is the identity."""
        curvature = 2 * _ACTIVE_SHARE * rows * c_at(state, state.search.place)
        gains = (1 + curvature * state.values) ** power
        along = exact_dot(state.vectors.T, matrix) * (gains - gains[0])[:, None]
        return gains[0] * matrix + exact_dot(state.vectors, along)

    def weights_at(state: State, point: jax.Array) -> jax.Array:
        return precondition(state, point.reshape(shape), -0.5)

    def begin() -> State:
        none, zero = jnp.full(_MOST_FITS, UNRECORDED, float), jnp.int32(0)
        weights = jnp.zeros((width + 1, classes))
        search = Search(jnp.zeros(()), zero, none, none, zero, weights, zero, jnp.array(False))
        spectrum = leading_spectrum(data.x, PRECONDITIONER_RANK)
        return State(*spectrum, lbfgs.start(jnp.zeros(shape).ravel()), search)

    def next_fit(state: State) -> State:
        weights = weights_at(state, state.solver.point)
        score = _held_out_accuracy(data, classes, folds, weights) if folds else UNRECORDED
        status = jnp.where(state.solver.stopped, int(Status.OK), int(Status.UNCONVERGED))
        status = status_if(jnp.isfinite(state.solver.value), status)
        search = _record(state.search, jnp.asarray(score, float), weights[:, -classes:], status)
        state = state._replace(search=search._replace(done=search.done | (c is not None)))
        return state._replace(solver=lbfgs.start(precondition(state, weights, 0.5).ravel()))

    def advance(state: State, _: jax.Array) -> State:
        objective = _objective(data, classes, folds, c_at(state, state.search.place))
        until = jnp.where(state.search.done, 0, state.solver.iteration + per_round)
        solver = jax.lax.while_loop(
            lambda solver: ~solver.stopped & (solver.iteration < until),
            lambda solver: lbfgs.iterate(
                lambda point: objective(weights_at(state, point)), solver, tolerance
            ),
            state.solver,
        )
        ended = (solver.stopped | (solver.iteration >= _MOST_ITERATIONS)) & ~state.search.done
        return jax.lax.cond(ended, next_fit, lambda same: same, state._replace(solver=solver))

    def progress(state: State) -> jax.Array:
        fits = state.search.fits + state.solver.iteration / (state.solver.iteration + 20)
        share = fits / jnp.maximum(1 if c is not None else _FEWEST_FITS + 1, state.search.fits + 1)
        return jnp.where(state.search.done, 1, share)

    def finish(state: State) -> Solution:
        search = state.search
        tried = jnp.where(search.places < UNRECORDED, c_at(state, search.places), UNRECORDED)
        best, curve = search.best, {"c": tried, "score": search.scores}
        return Solution(search.weights, tried[best], search.scores[best], search.status, curve)

    return Process(begin, advance, progress, finish)
