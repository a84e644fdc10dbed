"""Compiled programs that a later command loads from the user's cache, with no tracing.

JAX's own cache finds a program by its traced text. This one finds it by the package's code, the
function and the arguments' shapes. Loading an entry can run code, so none is ever read from a run.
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
from typing import ClassVar, ParamSpec

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize

A = ParamSpec("A")
_UNUSED_OPTION = "xla_gpu_redzone_padding_bytes"
_CONTEXTS = (
    jax.enable_x64, jax.default_matmul_precision, jax.default_device, jax.debug_nans,
    jax.debug_infs, jax.numpy_rank_promotion, jax.numpy_dtype_promotion, jax.log_compiles,
    jax.check_tracer_leaks,
)  # fmt: skip


def in_this_context[**A, R](function: Callable[A, R]) -> Callable[A, R]:
    """`function` for another thread, under the settings of the `with jax...` blocks in this one."""
    values = [(context, context.value) for context in _CONTEXTS]
    eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]

    def inside(*arguments: A.args, **keywords: A.kwargs) -> R:
        with jax.disable_jit(eager), contextlib.ExitStack() as stack:
            for context, value in values:
                stack.enter_context(context(value))
            return function(*arguments, **keywords)

    return inside


@functools.cache
def _prepare_lapack() -> None:
    """JAX finds LAPACK's routines while it lowers a call to one, and would crash without them."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1))


def _loaded(entry: Path, arguments: tuple[object, ...]) -> jax.stages.Compiled | None:
    with contextlib.suppress(OSError):
        content = entry.read_bytes()
        if content[:32] == hashlib.sha256(content[32:]).digest():
            executable, results = pickle.loads(content[32:])
            if b"lapack_" in executable:
                _prepare_lapack()
            return deserialize_and_load(executable, jax.tree.structure((arguments, {})), results)
    return None


def _compiled_into(entry: Path, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    # An executable from JAX's cache is saved without its kernels, so this must miss that cache.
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
    """A jitted function. `identity` tells it from all others, or is None if nothing can."""

    cache: ClassVar[tuple[Path, str] | None] = None
    """The folder, and a text that changes with the code, the libraries and the machine."""

    def __init__(self, jitted: jax.stages.Wrapped, identity: object) -> None:
        self.jitted, self._identity = jitted, identity
        self._known: dict[Hashable, jax.stages.Compiled] = {}

    def __call__(self, *arguments: object) -> R:
        if (signature := self._signature(arguments)) is None:
            return self.jitted(*arguments)
        if not self._is_known(signature, arguments):
            self._compile(signature, self.jitted.lower(*arguments))
        return self._known[signature](*arguments)

    def prepare(self, pool: Executor, *arguments: object) -> R:
        """Trace it now, and compile it in `pool`. Returns the shapes of its result."""
        signature = self._signature(arguments)
        if signature is not None and self._is_known(signature, arguments):
            return self._known[signature].out_info
        lowered = self.jitted.lower(*arguments)
        pool.submit(in_this_context(self._compile), signature, lowered)
        return lowered.out_info

    def _signature(self, arguments: tuple[object, ...]) -> Hashable:
        if self.cache is None or self._identity is None:
            return None
        if [device.platform for device in jax.devices()] != ["cpu"]:  # An entry names no device.
            return None
        leaves, structure = jax.tree.flatten(arguments)
        kinds = ((kind.shape, kind.dtype, kind.weak_type) for kind in map(jax.typeof, leaves))
        return structure, *kinds, *(context.value for context in _CONTEXTS)

    def _entry(self, signature: Hashable) -> Path:
        assert self.cache is not None
        text = repr((self.cache[1], self._identity, signature))
        return self.cache[0] / hashlib.sha256(text.encode()).hexdigest()

    def _is_known(self, signature: Hashable, arguments: tuple[object, ...]) -> bool:
        if signature not in self._known and (found := _loaded(self._entry(signature), arguments)):
            self._known[signature] = found
        return signature in self._known

    def _compile(self, signature: Hashable, lowered: jax.stages.Lowered) -> None:
        if signature is None:
            lowered.compile()  # This fills JAX's own caches.
        else:
            self._known[signature] = _compiled_into(self._entry(signature), lowered)
