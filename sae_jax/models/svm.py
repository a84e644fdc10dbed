"""A one-versus-all SVM with the squared hinge, and C by cross-validation.

Each class minimises |w|^2 / 2 + C sum max(0, 1 - y (x w + b))^2, with the bias counted among the
weights. That is the objective of scikit-learn's `LinearSVC`.

The solver is preconditioned conjugate gradients (Polak and Ribiere's). Each class of each fold is a
column of one problem, with step lengths of its own. The rows' scores are carried along, so the line
search is exact and reads no features.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sae_jax.kernels.blocks import narrow_product, unpack
from sae_jax.kernels.compiler import exact_dot
from sae_jax.ops.whitening import leading_spectrum
from sae_jax.optimize.process import (
    UNRECORDED,
    Process,
    Status,
    all_finite,
    iterations_per_round,
    select,
    status_if,
)

_KERNEL_RANK, _KERNEL_SAMPLE = 32, 256
"""A kernel's later eigenvectors are local, and preconditioning along them slows the solver."""


def rank_for(width: int) -> int:
    """Return the preconditioner's rank. On very wide features, a high one costs what it saves."""
    return min(width + 1, 1025) if width <= 4096 else 256


class Point(NamedTuple):
    """A linear function in each column, and its scores on the training rows."""

    weights: jax.Array
    scores: jax.Array


class Spectrum(NamedTuple):
    """The directions in which the rows vary most, with ascending mean squares."""

    values: jax.Array
    vectors: jax.Array
    scores: jax.Array | None = None


class Space(Protocol):
    """What the solver needs to know about the form of the weights."""

    @property
    def size(self) -> int:
        """The number of weights in one function."""

    def spectrum(self) -> Spectrum: ...

    def mean_square(self) -> jax.Array:
        """Return the mean squared length of a row."""

    def dot(self, a: Point, b: Point) -> jax.Array:
        """Return each column's inner product, in the norm that is penalised."""

    def descent(
        self, weights: jax.Array, pull: jax.Array, spectrum: Spectrum, gains: jax.Array
    ) -> tuple[jax.Array, Point]:
        """Return the gradient of |w|^2 / 2 - sum(pull * scores), and its preconditioned step.

        The step is scaled by `gains` along the spectrum, and by the first gain elsewhere.
        """

    def exported(self, weights: jax.Array) -> jax.Array:
        """Return weights on the matrix's columns, with the bias as the last row."""


def decision(weights: jax.Array, x: jax.Array) -> jax.Array:
    """Scores (n, classes) from `weights` (columns + 1, classes), whose last row is the bias."""
    return narrow_product(x, weights[:-1], axis=1) + weights[-1]


class PrimalSpace(NamedTuple):
    x: jax.Array
    """The features, which may be packed."""

    @property
    def size(self) -> int:
        return self.x.shape[1] + 1

    def spectrum(self) -> Spectrum:
        return Spectrum(*leading_spectrum(self.x, rank_for(self.x.shape[1])))

    def mean_square(self) -> jax.Array:
        return 1 + jnp.sum(unpack(self.x[:256]) ** 2, axis=1).mean()

    def dot(self, a: Point, b: Point) -> jax.Array:
        return jnp.sum(a.weights * b.weights, axis=0)

    def descent(
        self, weights: jax.Array, pull: jax.Array, spectrum: Spectrum, gains: jax.Array
    ) -> tuple[jax.Array, Point]:
        gradient = weights - jnp.vstack([narrow_product(self.x, pull, axis=0), pull.sum(axis=0)])
        along = narrow_product(spectrum.vectors, gradient, axis=0) * (gains - gains[0])
        step = gains[0] * gradient + exact_dot(spectrum.vectors, along)
        return gradient, Point(step, decision(step, self.x))

    def exported(self, weights: jax.Array) -> jax.Array:
        return weights


class KernelSpace(NamedTuple):
    """A function is a weighted sum of the kernel plus 1, which gives it a bias."""

    x: jax.Array
    """The kernel between all training rows."""

    @property
    def size(self) -> int:
        return len(self.x)

    def spectrum(self) -> Spectrum:
        sampled = self.x[:, :_KERNEL_SAMPLE] + 1
        values, vectors = jnp.linalg.eigh(sampled[:_KERNEL_SAMPLE])
        values, vectors = values[-_KERNEL_RANK:], vectors[:, -_KERNEL_RANK:]
        floor = 1e-4 * values[-1]
        vectors *= (values > floor) * jax.lax.rsqrt(jnp.maximum(values, floor))
        scores = exact_dot(sampled, vectors)
        values, rotation = jnp.linalg.eigh(exact_dot(scores.T, scores) / len(scores))
        return Spectrum(
            jnp.maximum(values, 0), exact_dot(vectors, rotation), exact_dot(scores, rotation)
        )

    def mean_square(self) -> jax.Array:
        return 1 + jnp.diagonal(self.x).mean()

    def dot(self, a: Point, b: Point) -> jax.Array:
        return jnp.sum(a.weights * b.scores, axis=0)

    def descent(
        self, weights: jax.Array, pull: jax.Array, spectrum: Spectrum, gains: jax.Array
    ) -> tuple[jax.Array, Point]:
        assert spectrum.scores is not None
        excess = weights - pull
        gradient = decision(self.exported(excess), self.x)
        along = exact_dot(spectrum.scores.T, excess) * (gains - gains[0])
        step = (gains[0] * excess).at[:_KERNEL_SAMPLE].add(exact_dot(spectrum.vectors, along))
        return gradient, Point(step, gains[0] * gradient + exact_dot(spectrum.scores, along))

    def exported(self, weights: jax.Array) -> jax.Array:
        return jnp.vstack([weights, weights.sum(axis=0)])


_LARGE_VALUES = 2**25
_TOLERANCES = {"large": 1e-3, "searching": 1e-5, "given": 1e-7}
"""On the relative gap in the objective, for large data, a search for C, and a given C. The accuracy
settles long before even the loosest is met."""
_MOST_ITERATIONS = 5000
_MOST_FITS = 16
_FEWEST_FITS = 3
_GRID_RATIO = 10**0.5
_LINE_STEPS = 8
_PATIENCE = 10
"""After this many steps with no lower objective, only rounding error is left."""


class _Problem(NamedTuple):
    space: Space
    spectrum: Spectrum
    signs: jax.Array
    """(rows, columns) of 1 or -1, and 0 where a column does not train on a row."""
    c: jax.Array

    def slack(self, scores: jax.Array) -> jax.Array:
        return jax.nn.relu(jnp.abs(self.signs) - self.signs * scores)


class _CGState(NamedTuple):
    point: Point
    direction: Point
    gradient: jax.Array
    decrement: jax.Array
    """Each column's gradient times its preconditioned step: about twice its gap to the optimum."""
    lowest: jax.Array
    stalled_steps: jax.Array
    iteration: jax.Array
    stopped: jax.Array


def _start_cg(point: Point) -> _CGState:
    zero, none = jax.tree.map(jnp.zeros_like, point), jnp.full_like(point.scores[0], jnp.inf)
    count = jnp.int32(0)
    return _CGState(point, zero, zero.weights, none, none[0], count, count, jnp.array(False))


def _line_search(p: _Problem, point: Point, direction: Point) -> jax.Array:
    """Find the minimum along each direction, by Newton's method inside a shrinking bracket."""
    slope, curve = p.space.dot(direction, point), p.space.dot(direction, direction)
    gain = p.signs * direction.scores

    def refine(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        t, low, high = state
        slack = p.slack(point.scores + t * direction.scores)
        first = slope + t * curve - 2 * p.c * jnp.sum(slack * gain, axis=0)
        second = curve + 2 * p.c * jnp.sum((slack > 0) * gain**2, axis=0)
        low, high = jnp.where(first < 0, t, low), jnp.where(first > 0, t, high)
        guess = t - first / jnp.where(second > 0, second, 1)
        is_outside = ((guess < low) | (guess > high)) & jnp.isfinite(high - low)
        middle = jnp.where(is_outside, low, 0) / 2 + jnp.where(is_outside, high, 0) / 2
        return jnp.where(is_outside, middle, guess), low, high

    far = jnp.full_like(slope, jnp.inf)
    return jax.lax.fori_loop(0, _LINE_STEPS, refine, (jnp.zeros_like(slope), -far, far))[0]


def _iterate_cg(p: _Problem, state: _CGState, tolerance: float) -> _CGState:
    """Take one step, and stop if the objective is within a share `tolerance` of its minimum."""
    point, slack = state.point, p.slack(state.point.scores)
    value = jnp.sum(p.space.dot(point, point)) / 2 + p.c * jnp.sum(slack**2)
    # Only the rows inside the margin give the objective its curvature.
    gains = 1 / (1 + 2 * p.c * p.spectrum.values[:, None] * jnp.sum(slack > 0, axis=0))
    gradient, step = p.space.descent(point.weights, 2 * p.c * p.signs * slack, p.spectrum, gains)
    decrement = jnp.sum(step.weights * gradient, axis=0)
    change = jax.nn.relu(decrement - jnp.sum(step.weights * state.gradient, axis=0))
    momentum = change / jnp.where(state.decrement > 0, state.decrement, jnp.inf)
    direction = jax.tree.map(lambda old, new: momentum * old - new, state.direction, step)
    length = _line_search(p, point, direction)
    point = jax.tree.map(lambda old, change: old + length * change, point, direction)
    stalled_steps = jnp.where(value < state.lowest, 0, state.stalled_steps + 1)
    stopped = ~(decrement.sum() > tolerance * value) | (stalled_steps >= _PATIENCE)
    lowest = jnp.minimum(value, state.lowest)
    return _CGState(
        point, direction, gradient, decrement, lowest, stalled_steps, state.iteration + 1, stopped
    )


class SVMExamples(NamedTuple):
    x: jax.Array
    labels: jax.Array
    fold: jax.Array
    """The fold in which each row is held out."""


class _CSearch(NamedTuple):
    """A search over C = first_c * _GRID_RATIO ** exponent, which extends at its better end."""

    exponent: jax.Array
    fits: jax.Array
    exponents: jax.Array
    scores: jax.Array
    best: jax.Array
    weights: jax.Array
    status: jax.Array
    done: jax.Array


class SVMSolution(NamedTuple):
    weights: jax.Array
    """Fitted on all rows."""
    c: jax.Array
    score: jax.Array
    """The held-out accuracy at `c`; unrecorded without folds."""
    status: jax.Array
    tried: dict[str, jax.Array]
    """Each `c` of the search, and its `score`."""


class _FitState(NamedTuple):
    spectrum: Spectrum
    first_c: jax.Array
    solver: _CGState
    search: _CSearch


def _signs(data: SVMExamples, classes: int, folds: int) -> jax.Array:
    """Return the +1 or -1 targets of a model for each fold and a last one for all rows."""
    signs = jnp.where(data.labels[:, None] == jnp.arange(classes), 1.0, -1.0)
    model = jnp.arange(folds + 1)
    trains = (data.fold[:, None] != model) | (model == folds)
    return (trains[..., None] * signs[:, None]).reshape(len(signs), -1)


def _held_out_accuracy(data: SVMExamples, folds: int, scores: jax.Array) -> jax.Array:
    guesses = scores.reshape(len(scores), folds + 1, -1).argmax(axis=-1)
    held_out = data.fold[:, None] == jnp.arange(folds)
    return jnp.sum(held_out & (guesses[:, :folds] == data.labels[:, None])) / jnp.sum(held_out)


def _record(
    search: _CSearch, score: jax.Array, weights: jax.Array, status: jax.Array, fewest: int
) -> _CSearch:
    """Add a finished fit to the search, and choose the next C or end the search."""
    better = (search.fits == 0) | (score > search.scores[search.best])
    best, weights, status = select(
        better, (search.fits, weights, status), (search.best, search.weights, search.status)
    )
    exponents = search.exponents.at[search.fits].set(search.exponent)
    fits, low = search.fits + 1, exponents.min()
    high = exponents.max(where=exponents < UNRECORDED, initial=low)
    upward = (fits < fewest) | (exponents[best] == high)
    done = (fits == _MOST_FITS) | ~(upward | (exponents[best] == low))
    scores = search.scores.at[search.fits].set(score)
    exponent = jnp.where(upward, high + 1, low - 1)
    return _CSearch(exponent, fits, exponents, scores, best, weights, status, done)


def fit(
    data: SVMExamples, classes: int, folds: int, c: ArrayLike | None, *, is_kernel: bool = False
) -> Process[SVMSolution]:
    """Fit at `c`, or search for the C with the best accuracy over the first `folds` folds.

    With `is_kernel`, `data.x` is the kernel between its rows.
    """
    space: Space = KernelSpace(data.x) if is_kernel else PrimalSpace(data.x)
    (rows, width), columns = data.x.shape, (folds + 1) * classes
    kind = "large" if data.x.size > _LARGE_VALUES else "searching" if c is None else "given"
    # Few rows give noisy scores, so there one step down is no reason to turn back.
    fewest = _FEWEST_FITS - (kind == "large")
    per_round = iterations_per_round(8 * rows * width * max(columns, 40))

    def c_at(state: _FitState, exponent: jax.Array) -> jax.Array:
        return state.first_c * _GRID_RATIO**exponent

    def start() -> _FitState:
        unrecorded, zero = jnp.full(_MOST_FITS, UNRECORDED, float), jnp.int32(0)
        weights = jnp.zeros((space.size, classes))
        search = _CSearch(
            jnp.zeros(()), zero, unrecorded, unrecorded, zero, weights, zero, jnp.array(False)
        )
        first_c = 4 / space.mean_square() if c is None else jnp.asarray(c, float)
        point = Point(jnp.zeros((space.size, columns)), jnp.zeros((rows, columns)))
        return _FitState(space.spectrum(), first_c, _start_cg(point), search)

    def next_fit(state: _FitState) -> _FitState:
        point = state.solver.point
        score = _held_out_accuracy(data, folds, point.scores) if folds else UNRECORDED
        status = jnp.where(state.solver.stopped, int(Status.OK), int(Status.UNCONVERGED))
        status = status_if(all_finite(point), status)
        weights = point.weights[:, -classes:]
        search = _record(state.search, jnp.asarray(score, float), weights, status, fewest)
        search = search._replace(done=search.done | (c is not None))
        return state._replace(search=search, solver=_start_cg(point))

    def advance(state: _FitState, _: jax.Array) -> _FitState:
        signs = _signs(data, classes, folds)
        problem = _Problem(space, state.spectrum, signs, c_at(state, state.search.exponent))
        until = jnp.where(state.search.done, 0, state.solver.iteration + per_round)
        solver = jax.lax.while_loop(
            lambda solver: ~solver.stopped & (solver.iteration < until),
            lambda solver: _iterate_cg(problem, solver, _TOLERANCES[kind]),
            state.solver,
        )
        ended = (solver.stopped | (solver.iteration >= _MOST_ITERATIONS)) & ~state.search.done
        return jax.lax.cond(ended, next_fit, lambda same: same, state._replace(solver=solver))

    def progress(state: _FitState) -> jax.Array:
        fits = state.search.fits + state.solver.iteration / (state.solver.iteration + 20)
        share = fits / jnp.maximum(1 if c is not None else fewest + 1, state.search.fits + 1)
        return jnp.where(state.search.done, 1, share)

    def finish(state: _FitState) -> SVMSolution:
        search = state.search
        tried = jnp.where(search.exponents < UNRECORDED, c_at(state, search.exponents), UNRECORDED)
        best, curve = search.best, {"c": tried, "score": search.scores}
        weights = space.exported(search.weights)
        return SVMSolution(weights, tried[best], search.scores[best], search.status, curve)

    return Process(start, advance, progress, finish)
