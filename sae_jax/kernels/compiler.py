"""How this package has XLA compile and keep its programs, and what the hardware is good at."""

import contextlib
import enum
import functools
import hashlib
import inspect
import pickle
import secrets
import tempfile
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, subjaxprs

from sae_jax.resources import cores as cores

_UNUSED_OPTION = "xla_gpu_redzone_padding_bytes"
_JAX_OPTIONS = (
    jax.enable_x64, jax.default_matmul_precision, jax.default_device, jax.debug_nans,
    jax.debug_infs, jax.numpy_rank_promotion, jax.numpy_dtype_promotion, jax.log_compiles,
    jax.check_tracer_leaks,
)  # fmt: skip


def in_this_context[**A, R](function: Callable[A, R]) -> Callable[A, R]:
    """Wrap `function` so that another thread runs it under this thread's JAX options."""
    values = [(context, context.value) for context in _JAX_OPTIONS]
    eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]

    def inside(*arguments: A.args, **keywords: A.kwargs) -> R:
        with jax.disable_jit(eager), contextlib.ExitStack() as stack:
            for context, value in values:
                stack.enter_context(context(value))
            return function(*arguments, **keywords)

    return inside


@functools.cache
def _prepare_lapack() -> None:
    """Make JAX register LAPACK's routines, without which a loaded program would crash."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))


def _load(entry: Path, arguments: tuple[object, ...]) -> jax.stages.Compiled | None:
    """Load a cache entry, or return None if it is missing or damaged."""
    with contextlib.suppress(OSError):
        content = entry.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            executable, results = pickle.loads(content[32:])
            if b"lapack_" in executable:
                _prepare_lapack()
            return deserialize_and_load(executable, jax.tree.structure((arguments, {})), results)
    return None


def _compile_and_save(entry: Path, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    # An executable that came from JAX's own cache is serialised without its kernels. A random
    # value for an option that a CPU ignores makes that cache miss.
    compiled = lowered.compile({_UNUSED_OPTION: secrets.randbits(31)})  # type: ignore[dict-item]
    executable, _, results = serialize(compiled)
    content = pickle.dumps((executable, results))
    # A cache that is full or read-only only means tracing again.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=entry.parent) as folder:
        (scratch := Path(folder, entry.name)).write_bytes(
            hashlib.sha256(content).digest() + content
        )
        scratch.replace(entry)
    return compiled


class Executable[R]:
    """A jitted function that uses the cache, unless its `identity` is None."""

    cache: ClassVar[tuple[Path, str] | None] = None
    """The cache's folder, and a text that changes with the code, the libraries and the machine."""

    def __init__(self, jitted: jax.stages.Wrapped, identity: object) -> None:
        self.jitted, self._identity = jitted, identity
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def __call__(self, *arguments: object) -> R:
        if (signature := self._signature(arguments)) is None:
            return self.jitted(*arguments)
        if not self._try_to_load(signature, arguments):
            self._compile(signature, self.jitted.lower(*arguments))
        return self._compiled[signature](*arguments)

    def prepare(self, pool: Executor, *arguments: object) -> R:
        """Trace the function now and compile it in `pool`. Return the shapes of its result."""
        signature = self._signature(arguments)
        if signature is not None and self._try_to_load(signature, arguments):
            return self._compiled[signature].out_info
        lowered = self.jitted.lower(*arguments)
        pool.submit(in_this_context(self._compile), signature, lowered)
        return lowered.out_info

    def _signature(self, arguments: tuple[object, ...]) -> Hashable:
        """Return what selects a compiled program, or None if the cache cannot be used."""
        if self.cache is None or self._identity is None:
            return None
        # A cache entry does not record on which devices it runs.
        if [device.platform for device in jax.devices()] != ["cpu"]:
            return None
        leaves, structure = jax.tree.flatten(arguments)
        kinds = ((kind.shape, kind.dtype, kind.weak_type) for kind in map(jax.typeof, leaves))
        return structure, *kinds, *(context.value for context in _JAX_OPTIONS)

    def _entry(self, signature: Hashable) -> Path:
        assert self.cache is not None
        text = repr((self.cache[1], self._identity, signature))
        return self.cache[0] / hashlib.sha256(text.encode()).hexdigest()

    def _try_to_load(self, signature: Hashable, arguments: tuple[object, ...]) -> bool:
        if signature not in self._compiled and (found := _load(self._entry(signature), arguments)):
            self._compiled[signature] = found
        return signature in self._compiled

    def _compile(self, signature: Hashable, lowered: jax.stages.Lowered) -> None:
        if signature is None:
            lowered.compile()  # This fills JAX's own caches.
        else:
            self._compiled[signature] = _compile_and_save(self._entry(signature), lowered)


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
    optimization: OptimizationLevel = OptimizationLevel.FULL,
    identity: object = None,
) -> Executable[R]:
    """Apply `jax.jit` with this package's options, which JAX allows only on an outermost program.

    The compiled program is cached for later commands if it can be identified. A module-level
    function is identified by its name. A closure needs an `identity` that covers all it captures.
    """
    name = getattr(function, "__qualname__", "<unnamed>")
    if identity is None and inspect.isfunction(function) and "<" not in name:
        identity = function.__module__, name
    jitted = jax.jit(
        function, compiler_options=_OPTIONS | optimization.value, donate_argnums=donated
    )
    return Executable(jitted, identity and (identity, donated, optimization.name))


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
