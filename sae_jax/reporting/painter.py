"""Draw figures in a second process, which imports matplotlib while the first imports JAX."""

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sae_jax.reporting.panels import FigurePanel

_started: list[subprocess.Popen[bytes]] = []


def start() -> None:
    """Start the drawing process. It exits when its input closes, so it never outlives this one."""
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path[0] = {root!r}; from {__name__} import _serve; _serve()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    _started.append(subprocess.Popen([sys.executable, "-c", code], **pipes))  # type: ignore[call-overload]


def _serve() -> None:
    from sae_jax.reporting import drawing, panels

    drawing.draw(panels.curves("", "", "", {"": ([0, 1], [0, 1])}))  # Load the fonts early.
    pickle.dump(draw_all(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)


def draw_all(figures: Sequence[FigurePanel]) -> list[dict[str, bytes]]:
    """Draw in the second process. If there is none or it fails, draw here, where errors show."""
    if _started:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            return pickle.loads(_started.pop().communicate(pickle.dumps(figures))[0])
    from sae_jax.reporting.drawing import draw

    return [*map(draw, figures)]
