"""What a learner is: its settings, its parameters, its code and its loss."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from sae_jax.models.autoencoder import Params, decoder_of, init_autoencoder, squared_error
from sae_jax.models.networks import Layer
from sae_jax.ops.dense import product
from sae_jax.optimize.process import Terms
from sae_jax.settings import Value

State = dict[str, jax.Array]
"""What a learner tracks while it trains, such as how long each unit has been silent."""
PROGRESS = "progress"
"""A state with this entry is told the share of training that is done. Outside training it is 1."""
Solver = Literal["adam", "lbfgs", "lloyd"]

_UNITWISE = set[object]()


def unitwise[F: Callable[..., jax.Array]](activate: F) -> F:
    """Promise that a unit's code depends only on its own drive and its own entries of `encoder`.

    Extraction can then work on as many filters as fit the cache. An override makes no such promise.
    """
    _UNITWISE.add(activate)
    return activate


class Export(NamedTuple):
    """Which of SAELens's autoencoders computes a learner's code."""

    architecture: str
    arrays: tuple[str, ...] = ()
    """Those of `params["encoder"]` that it needs beside the kernel and the bias."""
    config: Mapping[str, Value] = {}
    """Its own entries of cfg.json."""


@dataclasses.dataclass(frozen=True)
class Learner(Protocol):
    """Subclass this, declare settings as fields, and override what differs from a ReLU autoencoder.

    Methods are pure functions of rows `x` (n, inputs). Parameters are a dict of layers, each a dict
    of arrays. `params["encoder"]` has a `kernel` (inputs, hidden), whose columns are the filters,
    and a `bias`; other arrays with one value a unit, such as thresholds, go beside them.
    """

    hidden: int
    target_width: int | None = dataclasses.field(default=None, kw_only=True)
    """The width of the targets `y`, if it predicts those instead of rebuilding `x`."""

    solvers: ClassVar[tuple[Solver, ...]] = ("adam", "lbfgs")
    """Those that can train it. `auto` is the first, or Adam once L-BFGS would be slow. With none,
    the initial parameters are kept."""
    rate: ClassVar[float] = 0.003
    """Adam's default learning rate."""
    defaults: ClassVar[Mapping[str, Value]] = {}
    """What `learn` gives settings that are left on auto, such as its `optimizer`."""
    decodes: ClassVar[bool] = True
    """Whether `decode` is fitted to the data. If not, it is measured at its best gain."""

    @classmethod
    def derived(cls, hidden: int, settings: Mapping[str, Value]) -> Mapping[str, Value]:
        """Fields that follow from the settings, such as a shape from a traced count."""
        return {}

    @property
    def decodings(self) -> int:
        """How many codes a step decodes. The plan of its memory follows from this."""
        return 1

    def init(self, key: jax.Array, x: jax.Array) -> Params:
        params = init_autoencoder(key, x.shape[1], self.hidden)
        if self.target_width:
            params["decoder"] = init_autoencoder(key, self.target_width, self.hidden)["decoder"]
        return params

    @unitwise
    def activate(self, encoder: Layer, preactivation: jax.Array) -> jax.Array:
        """The codes, from the pre-activations x W + b."""
        return jax.nn.relu(preactivation)

    def encode(self, params: Params, x: jax.Array) -> jax.Array:
        """The codes (n, hidden). Override `activate` where you can: extraction is faster then."""
        return self.activate(params["encoder"], preactivation(params, x))

    def decode(self, params: Params, codes: jax.Array) -> jax.Array:
        """Linear; with no kernel of its own, the decoder uses the encoder's."""
        decoder = decoder_of(params)
        return codes @ decoder["kernel"] + decoder.get("bias", 0)

    def loss(self, params: Params, key: jax.Array, x: jax.Array) -> Terms:
        """Named terms, whose sum is minimised. It need not call `encode` or form dense codes."""
        return {"reconstruction": squared_error(self.decode(params, self.encode(params, x)), x)}

    def constrain(self, params: Params) -> Params:
        """From the parameters that the optimiser moves to the ones in effect."""
        return params

    def unconstrain(self, params: Params) -> Params:
        """From a saved model's parameters to ones that the optimiser can go on moving."""
        return params

    def start(self, params: Params) -> State:
        """The state before the first step. A learner with a state trains by Adam."""
        return {}

    def step(
        self, params: Params, state: State, key: jax.Array, x: jax.Array, y: jax.Array | None = None
    ) -> tuple[Terms, State]:
        """The loss on a batch, and the next state.

        Targets `y` are passed only where there are some, and a `loss` of your own gets them last.
        """
        if y is not None and type(self).loss is Learner.loss:
            predicted = self.decode(params, self.encode(params, x))
            return {"reconstruction": squared_error(predicted, y)}, state
        return self.loss(params, key, *((x,) if y is None else (x, y))), state

    def finish(self, params: Params, state: State) -> Params:
        """The parameters to save, with whatever `encode` needs from the state."""
        return params

    def export(self) -> Export | None:
        """How SAELens loads it. An override of the code or of `decode` needs its own."""
        return Export("standard")

    def refit(self, params: Params, x: jax.Array) -> tuple[Params, Terms]:
        """For the solver `lloyd`: better parameters from one pass, and the cost before it."""
        return params, self.loss(params, jax.random.key(0), x)


def preactivation(params: Params, x: jax.Array) -> jax.Array:
    return jnp.matmul(x, params["encoder"]["kernel"]) + params["encoder"]["bias"]


def skip_path(params: Params, x: jax.Array) -> jax.Array | float:
    """What a transcoder adds to its decoded code. Training keeps it apart from any learner."""
    return product(x, params["skip"]["kernel"]) if "skip" in params else 0.0


def is_affine(learner: Learner) -> bool:
    """Whether its code is `activate` of x W + b, so that a linear map of x can fold into W."""
    return type(learner).encode is Learner.encode


def is_unitwise(learner: Learner) -> bool:
    return is_affine(learner) and type(learner).activate in _UNITWISE


def takes_targets(learner: Learner) -> bool:
    kind = type(learner)
    method = kind.loss if kind.step is Learner.step and kind.loss is not Learner.loss else kind.step
    is_tied = getattr(learner, "tied", False)
    return "adam" in kind.solvers and not is_tied and "y" in inspect.signature(method).parameters


def export_of(learner: Learner) -> Export | None:
    """None unless the class that says how it exports knew of every change to its code."""
    for kind in type(learner).__mro__:
        if "export" in vars(kind):
            return learner.export()
        if {"activate", "encode", "decode"} & vars(kind).keys():
            break
    return None
