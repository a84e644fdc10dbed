"""Multi-layer perceptrons, and the penalties on their weights."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.scipy.linalg import block_diag
from jax.typing import ArrayLike

from sae_jax.kernels.compiler import is_off
from sae_jax.kernels.dense import product
from sae_jax.ops.random import mask_out

Layer = dict[str, jax.Array]
"""A `kernel` (in, out) and a `bias`."""

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "silu": jax.nn.silu,
    "linear": lambda x: x,
}


def initializer(activation: str) -> nn.initializers.Initializer:
    """Glorot uniform; a sigmoid's slope of 1/4 asks for four times that."""
    return nn.initializers.variance_scaling(
        16 if activation == "sigmoid" else 1, "fan_avg", "uniform"
    )


def dense(
    width: int,
    name: str,
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init,
    *,
    use_bias: bool = True,
) -> nn.Dense:
    dtype = jnp.result_type(float)
    return nn.Dense(
        width, use_bias, param_dtype=dtype, kernel_init=kernel_init, dot_general=product, name=name
    )


class DropoutNoise(NamedTuple):
    """The dropout of a training pass. The rates may be traced."""

    key: jax.Array
    dropout: ArrayLike = 0.0
    input_dropout: ArrayLike = 0.0


def drop(key: jax.Array, x: jax.Array, rate: ArrayLike) -> jax.Array:
    # Linen's Dropout cannot take a traced rate.
    return mask_out(key, x, rate) * (1 / (1 - rate))


class MLP(nn.Module):
    """Dense layers of the given `widths`, with `activation` after all but the last."""

    widths: Sequence[int]
    activation: str

    @nn.compact
    def __call__(self, x: jax.Array, noise: DropoutNoise | None = None) -> jax.Array:
        for index, width in enumerate(self.widths):
            if index:
                x = ACTIVATIONS[self.activation](x)
            if noise is not None:
                rate = noise.dropout if index else noise.input_dropout
                x = drop(jax.random.fold_in(noise.key, index), x, rate)
            x = dense(width, f"{index}", initializer(self.activation))(x)
        return x


def init_layers(key: jax.Array, widths: Sequence[int], activation: str) -> list[Layer]:
    """Fresh layers that lead from `widths[0]` inputs through the other widths."""
    params = MLP(widths[1:], activation).init(key, jnp.zeros((1, widths[0])))["params"]
    return [dict(params[f"{index}"]) for index in range(len(widths) - 1)]


def forward(
    layers: Sequence[Layer], activation: str, x: jax.Array, noise: DropoutNoise | None = None
) -> jax.Array:
    """The last layer's output, before any activation."""
    network = MLP([len(layer["bias"]) for layer in layers], activation)
    params = {f"{index}": layer for index, layer in enumerate(layers)}
    return jnp.asarray(network.apply({"params": params}, x, noise))


def encode(
    layers: Sequence[Layer], activation: str, x: jax.Array, noise: DropoutNoise | None = None
) -> jax.Array:
    """The last layer's activations."""
    return ACTIVATIONS[activation](forward(layers, activation, x, noise))


def weight_count(widths: Sequence[int]) -> int:
    return sum(a * b for a, b in itertools.pairwise(widths))


def _on_kernels(
    change: Callable[[jax.Array, jax.Array], jax.Array], updates: optax.Updates, params: object
) -> optax.Updates:
    """Apply `change(update, weight)` to every matrix but an ensemble's stacked biases."""

    def visit(path: jax.tree_util.KeyPath, update: jax.Array, weight: jax.Array) -> jax.Array:  # type: ignore[type-arg]
        is_bias = weight.ndim < 2 or getattr(path[-1], "key", None) == "bias"
        return update if is_bias else change(update, weight)

    return jax.tree.map_with_path(visit, updates, params)


def penalties(l1: ArrayLike, l2: ArrayLike) -> optax.GradientTransformation:
    """Add the gradient of l1 sum|W| + l2 sum W^2 over the kernels.

    As part of the update it costs nothing; as part of the loss it would read every weight again.
    """

    def penalise(gradient: jax.Array, weight: jax.Array) -> jax.Array:
        gradient = gradient if is_off(l1) else gradient + l1 * jnp.sign(weight)
        return gradient if is_off(l2) else gradient + 2 * l2 * weight

    return optax.stateless(functools.partial(_on_kernels, penalise))


def decay(strength: ArrayLike, rates: optax.Schedule) -> optax.GradientTransformation:
    """Shrink the kernels apart from the optimiser's step (Loshchilov and Hutter, 2019)."""
    if is_off(strength):
        return optax.identity()

    def shrinking(rate: ArrayLike) -> optax.GradientTransformation:
        return optax.stateless(
            functools.partial(_on_kernels, lambda step, weight: step - rate * strength * weight)
        )

    return optax.inject_hyperparams(shrinking)(rates)


def merged(layers: Sequence[Layer]) -> list[Layer]:
    """Join an ensemble, stacked on a first axis, into one wide network that gives its mean."""
    first, *inner, last = layers
    kernels = [jnp.hstack([*first["kernel"]]), *(block_diag(*layer["kernel"]) for layer in inner)]
    hidden = zip(kernels, layers, strict=False)
    return [
        *({"kernel": kernel, "bias": layer["bias"].ravel()} for kernel, layer in hidden),
        {
            "kernel": jnp.vstack([*last["kernel"]]) / len(last["bias"]),
            "bias": last["bias"].mean(axis=0),
        },
    ]


def output_loss(kind: str, outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Each value's error: `squared`, or from logits `cross_entropy` or `sigmoid_squared`."""
    if kind == "cross_entropy":
        # A hot pixel past 1 would leave this with no minimum.
        return optax.sigmoid_binary_cross_entropy(outputs, jnp.clip(targets, 0, 1))
    return ((jax.nn.sigmoid(outputs) if kind == "sigmoid_squared" else outputs) - targets) ** 2
