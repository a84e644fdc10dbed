"""How this package asks XLA to compile, and what the hardware is good at."""

import enum
import functools
import inspect
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from sae_jax.ops.executables import Executable
from sae_jax.ops.executables import in_this_context as in_this_context
from sae_jax.resources import cores as cores

type Device = jax.Device  # type: ignore[valid-type]

_OPTIONS = {
    # XLA stops at 256 bits unless asked; it still uses only what the processor has.
    "xla_cpu_prefer_vector_width": 512,
    # Or each step copies the weights that its backward pass still reads.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # The same seed must give the same numbers, which GPU atomics and autotuning would break.
    "xla_gpu_deterministic_ops": True,
}

exact_dot = functools.partial(jnp.matmul, precision="highest")
"""A matrix product that accelerators do not round to fewer bits."""


class OptimizationLevel(enum.Enum):
    """How hard LLVM works on a CPU program's own kernels. Matrix products are compiled already."""

    FULL = dict[str, int]()
    TRAINING = {"xla_backend_optimization_level": 1}
    """A dense training step's many small kernels run no faster for more."""
    LEAST = {"xla_backend_optimization_level": 0}
    """For a program that takes far longer to compile than to run."""


def compile_program[R](
    function: Callable[..., R],
    donated: tuple[int, ...] = (),
    effort: OptimizationLevel = OptimizationLevel.FULL,
    identity: object = None,
) -> Executable[R]:
    """`jax.jit` for an outermost program; JAX refuses compiler options on a nested one.

    A later command can load a module's own function, or a closure whose `identity` spells out
    all that it encloses.
    """
    name = getattr(function, "__qualname__", "<unnamed>")
    if identity is None and inspect.isfunction(function) and "<" not in name:
        identity = function.__module__, name
    jitted = jax.jit(function, compiler_options=_OPTIONS | effort.value, donate_argnums=donated)
    return Executable(jitted, identity and (identity, donated, effort.name))


def as_one_kernel(loops: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Have XLA's CPU backend compile these loops whole, as it does the smallest ones.

    It would otherwise start several kernels in each turn. Such a kernel cannot hold a scatter,
    which vmap would make of an update, so a vmapped call takes its items in turn.
    """

    @jax.custom_batching.sequential_vmap
    def marked(*arguments: jax.Array) -> jax.Array:
        result = jax.jit(loops)(*arguments)
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return marked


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
    """Whether one trial's units are spread over devices. A gather of their rows would then be
    sent to every device before it is summed, so dense products are cheaper."""
    return bool(jax.sharding.get_abstract_mesh().auto_axes)


def bfloat16_is_faster() -> bool:
    """Whether the hardware has bfloat16 matrix instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    return not on_cpu() or (cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text())
