"""A study's command: flags in, `sae_jax.run`, and an exit status out."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from sae_jax.cli import compilation_cache, flags
from sae_jax.cli.help import described, help_text
from sae_jax.engine.grid import split_scans
from sae_jax.engine.progress import Interrupted
from sae_jax.errors import UsageError
from sae_jax.settings.components import plug_in
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.runs import Run, run

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def stop_on_signal(stop: threading.Event) -> Iterator[list[int]]:
    """Turn the first SIGINT or SIGTERM into a request to stop; a second one ends the process."""
    received: list[int] = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop.set()
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, handle) for number in _STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _image_size(text: str | None) -> tuple[int, ...] | None:
    sides = text.lower().replace("x", ":").split(":") if text else []
    if not all(side.isdecimal() for side in sides):
        raise UsageError(f"--image_size={text} is not SIDE or HEIGHT:WIDTH.")
    return tuple(map(int, sides)) or None


def close(finished: Run, *, drawn: bool) -> int:
    """Print the closing lines, and give the exit status."""
    print(f"\n{finished}\nResults: {finished.folder / ('report.html' if drawn else 'results.csv')}")
    if drawn and "units.html" in finished.stored.folder.volume.names():
        print(f"Units: {finished.folder / 'units.html'}")
    return 0 if finished.stored.selected or finished.stored.missing else 1


def run_study(name: str, arguments: Sequence[str], *, wants_help: bool) -> int:
    study, first = study_named(name), flags.define({"": [flags.PLUGIN]})
    flags.parse(first, arguments, known_only=True)  # A plug-in brings flags of its own.
    plug_in(first.plugin)
    own = flags.run_groups(study)
    groups = {**own, **flags.setting_groups(study)}
    if wants_help:
        print(help_text(name, "[flags]", SUMMARIES[name], described(groups)))
        return 0
    if stray := flags.parse(values := flags.define(groups), arguments):
        raise UsageError(f"{stray[0]!r} is not a flag. Write flags as --name=value.")
    keywords = {flag.name: getattr(values, flag.name) for group in own.values() for flag in group}
    keywords |= {"scan": split_scans(values.scan), "image_size": _image_size(values.image_size)}
    keywords |= flags.given_settings(study, values)
    del keywords["plugin"]

    compilation_cache.enable()
    stop = threading.Event()
    with stop_on_signal(stop) as signals:
        try:
            return close(run(name, **keywords, verbose=True, stop=stop), drawn=values.report)
        except Interrupted:
            print("Stopped and saved. The same command continues the run.", file=sys.stderr)
            # With no signal here, it was another host that got one.
            return 128 + next(iter(signals), signal.SIGTERM)
