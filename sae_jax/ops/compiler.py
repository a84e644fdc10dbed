"""How this package asks XLA to compile, and what the hardware is good at."""

import enum
import functools
import inspect
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, subjaxprs

from sae_jax.ops.executables import Executable
from sae_jax.ops.executables import in_this_context as in_this_context
from sae_jax.resources import cores as cores

type Device = jax.Device  # type: ignore[valid-type]

_OPTIONS = {
    # XLA stops at 256 bits unless asked; it still uses only what the processor has.
    "xla_cpu_prefer_vector_width": 512,
    # Without this, each training step copies the weights that its backward pass still reads.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # The same seed must give the same numbers, which GPU atomics and autotuning would break.
    "xla_gpu_deterministic_ops": True,
}

exact_dot = functools.partial(jnp.matmul, precision="highest")
"""A matrix product that accelerators do not round to fewer bits."""


class OptimizationLevel(enum.Enum):
    """How much LLVM optimises a CPU program. Matrix products are library calls at any level."""

    FULL = dict[str, int]()
    TRAINING = {"xla_backend_optimization_level": 1}
    """A higher level does not speed up the many small kernels of a dense training step."""
    LEAST = {"xla_backend_optimization_level": 0}
    """For a program that takes far longer to compile than to run."""


def compile_program[R](
    function: Callable[..., R],
    donated: tuple[int, ...] = (),
    effort: OptimizationLevel = OptimizationLevel.FULL,
    identity: object = None,
) -> Executable[R]:
    """Apply `jax.jit` with this package's options, which JAX allows only on an outermost program.

    The compiled program is cached for later commands if it can be identified. A module-level
    function is identified by its name. A closure needs an `identity` that covers all it captures.
    """
    name = getattr(function, "__qualname__", "<unnamed>")
    if identity is None and inspect.isfunction(function) and "<" not in name:
        identity = function.__module__, name
    jitted = jax.jit(function, compiler_options=_OPTIONS | effort.value, donate_argnums=donated)
    return Executable(jitted, identity and (identity, donated, effort.name))


def as_one_kernel(loops: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Have XLA's CPU backend compile a function's loops into one kernel.

    It would otherwise launch several kernels in each iteration. That kernel cannot hold a scatter,
    which is what `vmap` makes of an update, so a vmapped call handles its items one after another.
    """

    @jax.custom_batching.sequential_vmap
    def marked(*arguments: jax.Array) -> jax.Array:
        result = jax.jit(loops)(*arguments)
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return marked


def suits_a_loop(program: Jaxpr) -> bool:
    """Whether a training step keeps its speed inside a compiled loop.

    There, XLA's CPU backend takes ten times as long over the gradient of a convolution.
    """
    convolves = any(step.primitive.name == "conv_general_dilated" for step in program.eqns)
    return not on_cpu() or (not convolves and all(map(suits_a_loop, subjaxprs(program))))


def is_off(amount: object) -> bool:
    """Whether a setting is known to be 0 while tracing, so that its work can be left out."""
    return isinstance(amount, int | float) and amount == 0


def in_x64() -> bool:
    return jnp.result_type(float) == jnp.float64


def devices() -> list[Device]:
    """The devices to work on: all local ones, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def _platform() -> str:
    chosen = jax.default_device.value or jax.default_backend()
    return str(getattr(chosen, "platform", chosen))


def on_cpu() -> bool:
    return _platform() == "cpu"


def on_gpu() -> bool:
    return _platform() == "gpu"


def is_divided() -> bool:
    """Whether one trial's units are sharded over several devices."""
    return bool(jax.sharding.get_abstract_mesh().auto_axes)


def bfloat16_is_faster() -> bool:
    """Whether the hardware has bfloat16 matrix instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    return not on_cpu() or (cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text())
