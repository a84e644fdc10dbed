"""How this package asks XLA to compile, and what the hardware is good at."""

import contextlib
import enum
import functools
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from sae_jax.resources import cores as cores

A = ParamSpec("A")
R = TypeVar("R")
Device: TypeAlias = jax.Device  # type: ignore[valid-type]

_CONTEXTS = (
    jax.enable_x64, jax.default_matmul_precision, jax.default_device, jax.debug_nans,
    jax.debug_infs, jax.numpy_rank_promotion, jax.numpy_dtype_promotion, jax.log_compiles,
    jax.check_tracer_leaks,
)  # fmt: skip
_OPTIONS = {
    # XLA stops at 256 bits unless asked; it still uses only what the processor has.
    "xla_cpu_prefer_vector_width": 512,
    # The same seed must give the same numbers, which GPU atomics and autotuning would break.
    "xla_gpu_deterministic_ops": True,
}

exact_dot = functools.partial(jnp.matmul, precision="highest")
"""A matrix product that accelerators do not round to fewer bits."""


class Effort(enum.Enum):
    """How hard LLVM works on a CPU program's own kernels. Matrix products are compiled already."""

    FULL = dict[str, int]()
    TRAINING = {"xla_backend_optimization_level": 1}
    """A dense training step's many small kernels run no faster for more."""
    LEAST = {"xla_backend_optimization_level": 0} | (
        # The older emitters, which later releases lack, take a third of the time.
        {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    )
    """For a program that takes far longer to compile than to run."""


def compile_program(
    function: Callable[A, R], donated: tuple[int, ...] = (), effort: Effort = Effort.FULL
) -> Callable[A, R]:
    """`jax.jit` for an outermost program; JAX refuses compiler options on a nested one."""
    return jax.jit(function, compiler_options=_OPTIONS | effort.value, donate_argnums=donated)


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


def in_this_context(function: Callable[A, R]) -> Callable[A, R]:
    """`function` for another thread, under the settings of the `with jax...` blocks in this one."""
    values = [(context, context.value) for context in _CONTEXTS]
    eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]

    def inside(*arguments: A.args, **keywords: A.kwargs) -> R:
        with jax.disable_jit(eager), contextlib.ExitStack() as stack:
            for context, value in values:
                stack.enter_context(context(value))
            return function(*arguments, **keywords)

    return inside


def is_off(amount: object) -> bool:
    """Whether a setting is known to be 0 while tracing, so that its work can be left out."""
    return isinstance(amount, int | float) and amount == 0


def in_x64() -> bool:
    return jnp.result_type(float) == jnp.float64


def devices() -> list[Device]:
    """The devices to work on: all local ones, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def on_cpu() -> bool:
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


def is_divided() -> bool:
    """Whether one trial's units are spread over devices. A gather of their rows would then be
    sent to every device before it is summed, so dense products are cheaper."""
    return bool(jax.sharding.get_abstract_mesh().auto_axes)


def bfloat16_is_faster() -> bool:
    """Whether the hardware has bfloat16 matrix instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    return not on_cpu() or (cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text())
