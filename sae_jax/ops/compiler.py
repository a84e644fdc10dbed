"""How this package asks XLA to compile, and what the hardware is good at."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

_OPTIONS = {
    # XLA stops at 256 bits unless asked; it still uses only what the processor has.
    "xla_cpu_prefer_vector_width": 512,
    # The same seed must give the same numbers, which GPU atomics and autotuning would break.
    "xla_gpu_deterministic_ops": True,
}

exact_dot = functools.partial(jnp.matmul, precision="highest")
"""A matrix product that accelerators do not round to fewer bits."""


def compile_program(function: Callable[..., Any], **jit_options: Any) -> Any:
    """`jax.jit` for an outermost program; JAX refuses compiler options on a nested one."""
    return jax.jit(function, compiler_options=_OPTIONS, **jit_options)


def is_off(amount: Any) -> bool:
    """Whether a setting is known to be 0 while tracing, so that its work can be left out."""
    return isinstance(amount, int | float) and amount == 0


def in_x64() -> bool:
    return jnp.result_type(float) == jnp.float64


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def bfloat16_is_faster() -> bool:
    """Whether the hardware has bfloat16 matrix instructions."""
    cpuinfo = Path("/proc/cpuinfo")
    return not on_cpu() or (cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text())
