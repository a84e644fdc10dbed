"""A one-versus-all SVM with the squared hinge, and C by cross-validation.

Each class minimises |w|^2 / 2 + C sum max(0, 1 - y (x w + b))^2, with the bias counted among the
weights. That is the objective of scikit-learn's `LinearSVC`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.models import hinge
from sae_jax.models.svm_spaces import Columns, KernelRows, Point, Space, Spectrum
from sae_jax.optimize.lbfgs import iterations_per_round
from sae_jax.optimize.process import UNRECORDED, Process, Status, all_finite, select, status_if

_LARGE_VALUES = 2**25
_TOLERANCES = {"large": 1e-3, "searching": 1e-5, "given": 1e-7}
"""On the relative gap in the objective. The accuracy settles long before the loosest is met."""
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
    spectrum: Spectrum
    first_c: jax.Array
    solver: hinge.State
    search: Search


def _signs(data: Examples, classes: int, folds: int) -> jax.Array:
    """For one model per fold and a last one on all rows, which all share each read of the rows."""
    signs = jnp.where(data.labels[:, None] == jnp.arange(classes), 1.0, -1.0)
    model = jnp.arange(folds + 1)
    trains = (data.fold[:, None] != model) | (model == folds)
    return (trains[..., None] * signs[:, None]).reshape(len(signs), -1)


def _held_out_accuracy(data: Examples, folds: int, scores: jax.Array) -> jax.Array:
    guesses = scores.reshape(len(scores), folds + 1, -1).argmax(axis=-1)
    held_out = data.fold[:, None] == jnp.arange(folds)
    return jnp.sum(held_out & (guesses[:, :folds] == data.labels[:, None])) / jnp.sum(held_out)


def _record(
    search: Search, score: jax.Array, weights: jax.Array, status: jax.Array, fewest: int
) -> Search:
    better = (search.fits == 0) | (score > search.scores[search.best])
    best, weights, status = select(
        better, (search.fits, weights, status), (search.best, search.weights, search.status)
    )
    places = search.places.at[search.fits].set(search.place)
    fits, low = search.fits + 1, places.min()
    high = places.max(where=places < UNRECORDED, initial=low)
    upward = (fits < fewest) | (places[best] == high)
    done = (fits == _MOST_FITS) | ~(upward | (places[best] == low))
    scores = search.scores.at[search.fits].set(score)
    place = jnp.where(upward, high + 1, low - 1)
    return Search(place, fits, places, scores, best, weights, status, done)


def fit(
    data: Examples, classes: int, folds: int, c: ArrayLike | None, *, is_kernel: bool = False
) -> Process[Solution]:
    """Fit at `c`, or search for the C with the best accuracy over the first `folds` folds.

    With `is_kernel`, `data.x` is the kernel between its rows.
    """
    space: Space = KernelRows(data.x) if is_kernel else Columns(data.x)
    (rows, width), columns = data.x.shape, (folds + 1) * classes
    kind = "large" if data.x.size > _LARGE_VALUES else "searching" if c is None else "given"
    # Few rows give noisy scores, so there one step down is no reason to turn back.
    fewest = _FEWEST_FITS - (kind == "large")
    per_round = iterations_per_round(8 * rows * width * max(columns, 40))

    def c_at(state: State, place: jax.Array) -> jax.Array:
        return state.first_c * _GRID_RATIO**place

    def begin() -> State:
        none, zero = jnp.full(_MOST_FITS, UNRECORDED, float), jnp.int32(0)
        weights = jnp.zeros((space.size, classes))
        search = Search(jnp.zeros(()), zero, none, none, zero, weights, zero, jnp.array(False))
        first_c = 4 / space.mean_square() if c is None else jnp.asarray(c, float)
        point = Point(jnp.zeros((space.size, columns)), jnp.zeros((rows, columns)))
        return State(space.spectrum(), first_c, hinge.start(point), search)

    def next_fit(state: State) -> State:
        point = state.solver.point
        score = _held_out_accuracy(data, folds, point.scores) if folds else UNRECORDED
        status = jnp.where(state.solver.stopped, int(Status.OK), int(Status.UNCONVERGED))
        status = status_if(all_finite(point), status)
        weights = point.weights[:, -classes:]
        search = _record(state.search, jnp.asarray(score, float), weights, status, fewest)
        search = search._replace(done=search.done | (c is not None))
        return state._replace(search=search, solver=hinge.start(point))

    def advance(state: State, _: jax.Array) -> State:
        signs = _signs(data, classes, folds)
        problem = hinge.Problem(space, state.spectrum, signs, c_at(state, state.search.place))
        until = jnp.where(state.search.done, 0, state.solver.iteration + per_round)
        solver = jax.lax.while_loop(
            lambda solver: ~solver.stopped & (solver.iteration < until),
            lambda solver: hinge.iterate(problem, solver, _TOLERANCES[kind]),
            state.solver,
        )
        ended = (solver.stopped | (solver.iteration >= _MOST_ITERATIONS)) & ~state.search.done
        return jax.lax.cond(ended, next_fit, lambda same: same, state._replace(solver=solver))

    def progress(state: State) -> jax.Array:
        fits = state.search.fits + state.solver.iteration / (state.solver.iteration + 20)
        share = fits / jnp.maximum(1 if c is not None else fewest + 1, state.search.fits + 1)
        return jnp.where(state.search.done, 1, share)

    def finish(state: State) -> Solution:
        search = state.search
        tried = jnp.where(search.places < UNRECORDED, c_at(state, search.places), UNRECORDED)
        best, curve = search.best, {"c": tried, "score": search.scores}
        weights = space.exported(search.weights)
        return Solution(weights, tried[best], search.scores[best], search.status, curve)

    return Process(begin, advance, progress, finish)
