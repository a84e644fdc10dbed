"""Call functions in a second process, which holds the PyTorch model.

It is separate because JAX and PyTorch each bring their own CUDA libraries and threads, and so that
a stop need not wait for a forward pass.
"""

import atexit
import contextlib
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import IO

from sae_jax.errors import UsageError, flag, naming_flags

_POLL_SECONDS = 0.2
_running: list[subprocess.Popen[bytes]] = []
_lock = threading.Lock()


def disable_preallocation() -> None:
    """Keep JAX from taking most of a GPU's memory at its first use, since the model needs some."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def start() -> subprocess.Popen[bytes]:
    """Start the model's process unless it is running. It ends when its input closes, at exit."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise UsageError(
            "Running a model needs PyTorch and transformers: pip install '.[harvest]'."
        )
    disable_preallocation()
    if not _running:
        code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; _serve()"
        command, pipe = [sys.executable, "-c", code], subprocess.PIPE
        # PyTorch's idle threads would spin, which is several times slower on cores that are shared.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        _running.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))
    return _running[0]


@atexit.register
def stop() -> None:
    """End the process, which frees the model's memory. The next call starts another."""
    while _running:
        with contextlib.suppress(BrokenPipeError), _running.pop() as child:
            child.kill()


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe is not None
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not be read as an answer.
    # PyTorch is imported ahead of time. If that fails, the first request reports the same error.
    with contextlib.suppress(Exception):
        importlib.import_module("sae_jax.harvesting.hooked_model")
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            folder, is_command, function, arguments = pickle.load(sys.stdin.buffer)
            try:
                os.chdir(folder)
                with naming_flags() if is_command else contextlib.nullcontext():
                    result = function(*arguments)
                    for item in result if isinstance(result, Iterator) else [result]:
                        _send(answers, ("item", item))
                _send(answers, ("end", None))
            except (UsageError, OSError) as error:
                _send(answers, ("fault", error))
            except Exception:
                _send(answers, ("fault", RuntimeError(traceback.format_exc())))


def stream[*Arguments, R](
    function: Callable[[*Arguments], Iterator[R]],
    *arguments: *Arguments,
    check_stop: Callable[[], None] = lambda: None,
) -> Generator[R]:
    """Yield what `function` yields in the model's process. `check_stop` may raise to stop it."""
    with _lock, futures.ThreadPoolExecutor(1) as reader:
        child, kind, value = start(), "item", None
        assert child.stdout is not None
        try:
            _send(child.stdin, (os.getcwd(), bool(flag("")), function, arguments))
            while kind == "item":
                answer = reader.submit(pickle.load, child.stdout)
                check_stop()
                while not futures.wait([answer], _POLL_SECONDS).done:
                    check_stop()
                kind, value = answer.result()
                if kind == "item":
                    yield value
        except EOFError, BrokenPipeError:
            raise UsageError(
                f"The model's process ended with status {child.wait()}. It may need more memory."
            ) from None
        finally:
            if kind == "item":  # The process is still at work on a request that was abandoned.
                child.kill()
                reader.shutdown()
                stop()
    if isinstance(value, Exception):
        raise value


def call[*Arguments, R](function: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
    """Return `function(*arguments)`, computed in the model's process."""
    (result,) = stream(function, *arguments)  # type: ignore[arg-type,var-annotated]
    return result
