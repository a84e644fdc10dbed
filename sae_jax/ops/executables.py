"""A cache of compiled programs, from which a later command loads them without tracing.

JAX's own cache needs the traced program as its key. Here the key is the package's source, the
function and its arguments' shapes. Loading an entry can run code, so entries live only in the
user's cache folder and are never read from a run.
"""

import contextlib
import functools
import hashlib
import pickle
import secrets
import tempfile
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from pathlib import Path
from typing import ClassVar

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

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
