"""Digests of code, so that results from different code are never taken for the same."""

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

import jax
import numpy as np

_PACKAGE = Path(__file__).resolve().parents[1]
_FRONT_ENDS = ("cli", "estimators")
"""They are left out of the digest, since no stored result depends on them."""
_LIBRARIES = (_PACKAGE, *(Path(sysconfig.get_path(n)).resolve() for n in ("stdlib", "purelib")))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.dtype)
_KNOWN_BY_REPR = (range, slice, enum.Enum, PurePath, numbers.Number)
"""Library types whose value shows only in their `repr`."""


def _digest(parts: Iterator[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:12]


@functools.cache
def package_digest() -> str:
    """A digest of this package's source."""
    files = sorted(_PACKAGE.rglob("*.py"))
    kept = (file for file in files if file.relative_to(_PACKAGE).parts[0] not in _FRONT_ENDS)
    return _digest(file.read_text(encoding="utf-8").encode() for file in kept)


def code_digest(*things: object) -> str:
    """A digest of classes and functions, with the user's own functions and values that they use.

    It follows bytecode, not files: that works in a notebook, and a comment or a longer scan in
    the same script changes nothing.
    """
    homes = {getattr(thing, "__module__", None) for thing in things}
    # Older models store the digest of the values alone, so it has to stay a prefix.
    values = _digest(_values_in(things, state := _WalkState({}, homes, [])))
    return values + _digest(iter([repr(state.shapes).encode()]))[:6]


class _WalkState(NamedTuple):
    seen: dict[int, tuple[int, object]]
    """By id: each object's number, and the object, so that its id is not reused."""
    homes: set[str | None]
    """Modules that count as the user's, wherever they are installed."""
    shapes: list[object]
    """The nesting, which tells ((1, 2), (3,)) from ((1,), (2, 3))."""

    def is_own(self, module: str | None) -> bool:
        return module in self.homes or not _is_library(module)


def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    if file is None:
        return module in sys.builtin_module_names
    path = Path(file).resolve()
    return "site-packages" in path.parts or any(map(path.is_relative_to, _LIBRARIES))


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [
        *dis.get_instructions(code),
        *(step for inner in nested for step in _instructions(inner)),
    ]


def _enclosed(function: types.FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable may not be assigned yet.
            values.append(cell.cell_contents)
    return values


def _used_by(function: types.FunctionType) -> list[object]:
    steps = _instructions(function.__code__)
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    attributes = [step.argval for step in steps if step.opname == "LOAD_ATTR"]
    values = [*map(function.__globals__.get, names), *_enclosed(function)]
    modules = [v for v in values if isinstance(v, types.ModuleType) and not _is_library(v.__name__)]
    values += [vars(module).get(name) for module in modules for name in attributes]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, values]


def _members(kind: type) -> list[object]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    own = {
        name: value
        for name, value in vars(kind).items()
        if name in ("__call__", "__post_init__") or not name.startswith(("__", "_abc", "_is_"))
    }
    return [kind.__bases__, [(field.name, field.default) for field in fields], own]


def _values_in(thing: object, state: _WalkState) -> Iterator[bytes]:
    """Yield the plain values and arrays that `thing` is made of or refers to."""
    inner: list[object] = []
    if isinstance(thing, _PLAIN):
        yield repr(thing).encode()
    elif isinstance(thing, np.ndarray | np.generic | jax.Array):
        is_key = jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(thing) if is_key else thing)  # type: ignore[arg-type]
        yield repr((array.shape, array.dtype)).encode()
        yield repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    elif id(thing) in state.seen:
        state.shapes.append(("again", state.seen[id(thing)][0]))
    else:
        state.seen[id(thing)] = len(state.seen), thing
        if isinstance(thing, list | tuple):
            inner = list(thing)
        elif isinstance(thing, set | frozenset):
            inner = sorted(thing, key=repr)
        elif isinstance(thing, Mapping):
            inner = list(thing.items())
        elif isinstance(thing, types.CodeType):
            inner = [thing.co_code, thing.co_names, thing.co_consts]
        elif isinstance(thing, functools.partial):
            inner = [thing.func, thing.args, thing.keywords]
        elif isinstance(thing, types.MethodType):
            inner = [thing.__func__, thing.__self__]
        elif isinstance(thing, property | functools.cached_property):
            inner = [thing.fget if isinstance(thing, property) else thing.func]
        elif isinstance(thing, types.ModuleType):
            inner = [thing.__name__]
        elif isinstance(thing, type):
            inner = _members(thing) if state.is_own(thing.__module__) else [thing.__qualname__]
        elif callable(thing) and inspect.unwrap(thing) is not thing:
            inner = [inspect.unwrap(thing)]
        elif isinstance(thing, types.FunctionType):
            # A library's closure, such as an optax schedule, holds the user's numbers.
            is_own = state.is_own(thing.__module__)
            inner = _used_by(thing) if is_own else [thing.__qualname__, _enclosed(thing)]
        else:
            is_own = state.is_own(type(thing).__module__) or dataclasses.is_dataclass(thing)
            inner = [type(thing), getattr(thing, "__dict__", None) if is_own else None]
            state.shapes.append(repr(thing) if isinstance(thing, _KNOWN_BY_REPR) else None)
    state.shapes.append(len(inner))
    for item in inner:
        yield from _values_in(item, state)
