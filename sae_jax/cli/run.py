"""A study's command: flags in, `sae_jax.run`, and an exit status out."""

import signal
import sys
import threading
from collections.abc import Callable, Sequence

from sae_jax.cli import compilation_cache, flags
from sae_jax.cli.help import described, help_text
from sae_jax.engine.grid import split_scans
from sae_jax.engine.placement import keep_cpu_backend
from sae_jax.engine.progress import Interrupted
from sae_jax.errors import UsageError
from sae_jax.settings.components import plug_in
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.runs import Run, run


def run_until_signal(command: Callable[[threading.Event], int], stopped_message: str) -> int:
    """Run `command(stop)`, and return its exit status.

    The first SIGINT or SIGTERM sets `stop`, and a second one ends the process.
    """
    stop, received = threading.Event(), list[int]()

    def handle(number: int, _: object) -> None:
        received.append(number)
        stop.set()
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return command(stop)
    except Interrupted:
        print(stopped_message, file=sys.stderr)
        # If this process got no signal, another host did.
        return 128 + next(iter(received), signal.SIGTERM)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _image_size(text: str | None) -> tuple[int, ...] | None:
    sides = text.lower().replace("x", ":").split(":") if text else []
    if not all(side.isdecimal() for side in sides):
        raise UsageError(f"--image_size={text} is not SIDE or HEIGHT:WIDTH.")
    return tuple(map(int, sides)) or None


def print_results(finished: Run, has_report: bool) -> int:
    """Print a run's closing lines, and return the exit status."""
    results = finished.folder / ("report.html" if has_report else "results.csv")
    print(f"\n{finished}\nResults: {results}")
    if has_report and "units.html" in finished.stored.folder.volume.names():
        print(f"Units: {finished.folder / 'units.html'}")
    return 0 if finished.stored.selected or finished.stored.missing else 1


def run_study(name: str, arguments: Sequence[str], *, wants_help: bool) -> int:
    keep_cpu_backend()  # A plug-in may use a device as it loads, and then it would be too late.
    study, early = study_named(name), flags.define({"": [flags.PLUGIN]})
    flags.parse(early, arguments, known_only=True)  # A plug-in brings flags of its own.
    plug_in(early.plugin)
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
    return run_until_signal(
        lambda stop: print_results(run(name, **keywords, verbose=True, stop=stop), values.report),
        "Stopped and saved. The same command continues the run.",
    )
