"""The `Learner` protocol, which every way of learning a dictionary follows."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from sae_jax.kernels.dense import product
from sae_jax.models.autoencoder import Params, decoder_of, init_autoencoder, squared_error
from sae_jax.models.networks import Layer
from sae_jax.optimize.process import Terms
from sae_jax.settings import Value

LearnerState = dict[str, jax.Array]
"""What a learner tracks while it trains, such as how long each unit has been silent."""
PROGRESS = "progress"
"""If a state has this key, training keeps it at the fraction done. Outside training it is 1."""
Solver = Literal["adam", "lbfgs", "lloyd"]

_UNITWISE = set[object]()


def unitwise[F: Callable[..., jax.Array]](activate: F) -> F:
    """Mark a learner's `activate` as treating each unit on its own.

    A unit's code must depend only on its own pre-activation and its own entries of `encoder`.
    Feature extraction can then work on as many filters at a time as fit the processor's cache. A
    method that overrides a marked one needs the mark again.

    Args:
        activate: The method.

    Returns:
        The same method.
    """
    _UNITWISE.add(activate)
    return activate


class Export(NamedTuple):
    """Names the SAELens autoencoder that computes a learner's code. `Learner.export` returns it."""

    architecture: str
    """The architecture's name in SAELens, such as `standard`, `topk` or `jumprelu`."""
    arrays: tuple[str, ...] = ()
    """The entries of `params["encoder"]` that it needs besides `kernel` and `bias`."""
    config: Mapping[str, Value] = {}
    """Further entries for SAELens's cfg.json, such as `k`."""


@dataclasses.dataclass(frozen=True)
class Learner(Protocol):
    """A way to learn a code for rows of data. By default it is an untied ReLU autoencoder.

    Subclass it, declare settings as fields, and override what differs. Every method must be a pure
    function that JAX can trace. Training makes these calls:

        raw = init(key, x)
        state = start(raw)
        for each batch:
            terms, state = step(constrain(raw), state, key, batch)
            raw = the optimiser's update, from the gradient of the summed terms
        params = finish(constrain(raw), state)

    The saved `params` then go to `encode` and `decode`. They are a dict of layers, each a dict of
    arrays. `params["encoder"]` has a `kernel` (inputs, hidden), whose columns are the filters, a
    `bias`, and any other array with a value for each unit, such as thresholds.
    """

    hidden: int
    """The number of units."""
    target_width: int | None = dataclasses.field(default=None, kw_only=True)
    """The width of the targets `y`, if it predicts those instead of rebuilding `x`."""

    solvers: ClassVar[tuple[Solver, ...]] = ("adam", "lbfgs")
    """The solvers that can train it. The default is the first, or `adam` where L-BFGS would be
    slow. With none, the initial parameters are kept."""
    rate: ClassVar[float] = 0.003
    """Adam's default learning rate."""
    defaults: ClassVar[Mapping[str, Value]] = {}
    """Values that the `learn` study gives to settings left on auto, such as `optimizer`."""
    decodes: ClassVar[bool] = True
    """Whether `decode` is fitted to the data. If not, its output is rescaled before it is scored.
    """

    @classmethod
    def derived(cls, hidden: int, settings: Mapping[str, Value]) -> Mapping[str, Value]:
        """Compute fields that are not settings themselves, such as a shape for a traced count.

        Args:
            hidden: The number of units.
            settings: The values of this learner's settings.

        Returns:
            The fields' values by name. They are never traced.
        """
        return {}

    @property
    def decodings(self) -> int:
        """How many times a step decodes a batch. The estimate of its memory uses this."""
        return 1

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        """Draw the parameters that training starts from.

        Args:
            key: A random key.
            x: A sample of the training rows, of shape (n, inputs).

        Returns:
            The parameters that the optimiser moves.
        """
        params = init_autoencoder(key, x.shape[1], self.hidden)
        if self.target_width:
            params["decoder"] = init_autoencoder(key, self.target_width, self.hidden)["decoder"]
        return params

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        """Apply the non-linearity. The default is ReLU.

        Args:
            encoder: `params["encoder"]`, or some units' share of it if this is `unitwise`.
            preactivation: `x @ kernel + bias`, of shape (n, units).

        Returns:
            The codes, of the same shape.
        """
        return jax.nn.relu(preactivation)

    def encode(self, params: Params, x: jax.Array) -> jax.Array:
        """Compute codes. Override `activate` instead if you can: extraction is faster then.

        Args:
            params: The parameters in effect.
            x: Rows of shape (n, inputs).

        Returns:
            The codes, of shape (n, hidden).
        """
        return self.activate(params["encoder"], preactivation(params, x))

    def decode(self, params: Params, codes: jax.Array) -> jax.Array:
        """Reconstruct rows linearly. A decoder with no kernel is tied to the encoder's.

        Args:
            params: The parameters in effect.
            codes: Codes of shape (n, hidden).

        Returns:
            The reconstructed rows, or the predicted targets.
        """
        decoder = decoder_of(params)
        return codes @ decoder["kernel"] + decoder.get("bias", 0)

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        """Compute the loss, by default half the squared error. It need not call `encode`.

        Args:
            params: The parameters in effect.
            key: A random key. Minibatch training gives a new one at each step.
            x: Rows of shape (n, inputs). Add a parameter `y=None` to be given targets too.

        Returns:
            Scalar terms by name. Their sum is minimised, and each gets a curve.
        """
        return {"reconstruction": squared_error(self.decode(params, self.encode(params, x)), x)}

    def constrain(self, params: Params) -> Params:
        """Apply constraints, such as filters of unit length. The default changes nothing.

        Args:
            params: The parameters that the optimiser moves.

        Returns:
            The parameters in effect. Gradients pass through this function.
        """
        return params

    def unconstrain(self, params: Params) -> Params:
        """Invert `constrain`, so that training can continue from a saved model.

        Args:
            params: The saved model's parameters.

        Returns:
            Parameters for the optimiser to move.
        """
        return params

    def start(self, params: Params) -> LearnerState:
        """Create the state that `step` carries, such as counts of how often units fire.

        Args:
            params: The initial parameters.

        Returns:
            A dict of arrays, empty by default. Only minibatch training updates it.
        """
        return {}

    def step(
        self,
        params: Params,
        state: LearnerState,
        key: jax.Array,
        x: jax.Array,
        y: jax.Array | None = None,
    ) -> tuple[Terms, LearnerState]:
        """Compute the loss on a batch and update the state. The default calls `loss`.

        Args:
            params: The parameters in effect.
            state: The state from `start`, or from the step before.
            key: A new random key.
            x: Rows of shape (n, inputs).
            y: A transcoder's targets, less its skip term. It is passed only if there are targets.

        Returns:
            The terms, as from `loss`, and a new state of the same shapes.
        """
        if y is not None and type(self).loss is Learner.loss:
            predicted = self.decode(params, self.encode(params, x))
            return {"reconstruction": squared_error(predicted, y)}, state
        return self.loss(params, key, *((x,) if y is None else (x, y))), state

    def finish(self, params: Params, state: LearnerState) -> Params:
        """Prepare the model for saving. It also runs at checks during training.

        Args:
            params: The parameters in effect.
            state: The latest state, which is not saved.

        Returns:
            The parameters to save, with whatever `encode` needs from the state.
        """
        return params

    def export(self) -> Export | None:
        """Say how SAELens can load it. A class that changes the code or `decode` must override
        this.

        Returns:
            An `Export`, or None if SAELens has no matching architecture.
        """
        return Export("standard")

    def refit(self, params: Params, x: jax.Array) -> tuple[Params, Terms]:
        """Take one pass of the `lloyd` solver, which uses no gradients.

        Args:
            params: The current parameters.
            x: All the training rows.

        Returns:
            Better parameters, and the terms of the loss before this pass.
        """
        return params, self.loss(params, jax.random.key(0), x)


def preactivation(params: Params, x: jax.Array) -> jax.Array:
    return jnp.matmul(x, params["encoder"]["kernel"]) + params["encoder"]["bias"]


def skip_path(params: Params, x: jax.Array) -> jax.Array | float:
    """Return a transcoder's linear skip term. It is trained outside the learner."""
    return product(x, params["skip"]["kernel"]) if "skip" in params else 0.0


def is_affine(learner: Learner) -> bool:
    """Whether the code is a function of x W + b, so that a linear map of x can fold into W."""
    return type(learner).encode is Learner.encode


def is_unitwise(learner: Learner) -> bool:
    return is_affine(learner) and type(learner).activate in _UNITWISE


def takes_targets(learner: Learner) -> bool:
    """Whether it is untied, trains on minibatches, and has a `step` or `loss` that takes `y`."""
    kind = type(learner)
    method = kind.loss if kind.step is Learner.step and kind.loss is not Learner.loss else kind.step
    is_tied = getattr(learner, "tied", False)
    return "adam" in kind.solvers and not is_tied and "y" in inspect.signature(method).parameters


def export_of(learner: Learner) -> Export | None:
    """Return `learner.export()`, or None if a subclass changed the code but not `export`."""
    for kind in type(learner).__mro__:
        if "export" in vars(kind):
            return learner.export()
        if {"activate", "encode", "decode"} & vars(kind).keys():
            break
    return None
