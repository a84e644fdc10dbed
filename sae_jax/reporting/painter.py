"""Draw figures in a second process, which imports matplotlib while the first imports JAX."""

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sae_jax.reporting.panels import Figure

_started: list[subprocess.Popen[bytes]] = []


def start() -> None:
    """The process ends when this one does, however that ends, since its input is then closed."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path[0] = {root!r}; from {__name__} import _serve; _serve()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    _started.append(subprocess.Popen([sys.executable, "-c", code], **pipes))  # type: ignore[call-overload]


def _serve() -> None:
    from sae_jax.reporting import drawing, panels

    drawing.draw(panels.curves("", "", "", {"": ([0, 1], [0, 1])}))  # It loads the fonts.
    pickle.dump(draw_all(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


def draw_all(figures: Sequence[Figure]) -> list[dict[str, bytes]]:
    """The files of each. If the other process has failed, drawing here shows why."""
    if _started:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            return pickle.loads(_started.pop().communicate(pickle.dumps(figures))[0])
    from sae_jax.reporting.drawing import draw

    return [*map(draw, figures)]
