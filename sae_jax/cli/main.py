"""The `sae-jax` program. It imports JAX only once it knows the command."""

import atexit
import gc
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence

import sae_jax
from sae_jax import cli
from sae_jax.cli.help import help_text
from sae_jax.errors import UsageError, naming_flags
from sae_jax.reporting import painter
from sae_jax.studies import SUMMARIES, study_named

TOOLS = {
    "harvest": ("", "a Hugging Face model's activations, as shards for learn"),
    "presets": ("", "each preset with its study, score and run time"),
    "report": ("DIR", "rebuild a run's figures and report from what is stored"),
    "apply": (
        "MODEL INPUT OUTPUT",
        "a model's outputs for new examples, as .npz, .csv or .parquet",
    ),
    "browse": ("MODEL", "write the unit browser of any trial or dictionary"),
    "units": ("MODEL TEXT", "the units that fire on each token of a new text"),
    "export": ("MODEL DIR", "a model of learn, as a folder that SAELens or circuit-tracer loads"),
}
_COMMANDS = {name: ("[flags]", summary) for name, summary in SUMMARIES.items()} | TOOLS
_HELP_FLAGS = {"--help", "-h", "-help", "--helpfull", "--helpshort"}


def _usage() -> str:
    lines = "".join(
        f"  sae-jax {f'{name} {rest}':<25} {about}\n" for name, (rest, about) in _COMMANDS.items()
    )
    return f"{sae_jax.__doc__}\n\n{lines}\nsae-jax COMMAND --help lists its flags."


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"sae-jax: {message}", file=sys.stderr)


def _dispatch(command: str, arguments: Sequence[str]) -> int:
    if command in {*_HELP_FLAGS, "help", "--version"}:
        print(f"sae-jax {sae_jax.__version__}" if command == "--version" else _usage())
        return 0
    if command not in _COMMANDS:
        raise UsageError(f"There is no command {command!r}.\n\n{_usage()}")

    wants_help = bool(_HELP_FLAGS.intersection(arguments))
    may_plug_in = any(re.match("--?(plugin|flagfile)", argument) for argument in arguments)
    if wants_help and not (may_plug_in and command in SUMMARIES):
        print(help_text(command, *_COMMANDS[command]))
        return 0
    if cli.owns_process and command in (*SUMMARIES, "report") and "--noreport" not in arguments:
        painter.start()
    if command in ("harvest", "units") or any(a.startswith("--model") for a in arguments):
        from sae_jax.harvesting import process

        process.start()  # It imports PyTorch while this process imports JAX.
    if cli.owns_process:
        gc.disable()  # Imports make many objects and no garbage, so collecting only wastes time.
    from sae_jax.cli import run, tools

    if command in SUMMARIES:
        study_named(command)
    if cli.owns_process:
        gc.freeze()
        gc.enable()
    if command in SUMMARIES:
        return run.run_study(command, arguments, wants_help=wants_help)
    return tools.run_tool(command, TOOLS[command][0], arguments)


def execute(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    command, *rest = arguments or ["--help"]
    try:
        with naming_flags(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _dispatch(command, rest)
    except UsageError as error:
        print(f"sae-jax: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        advice = "Stored results are safe: mend that, and run the same command again."
        print(f"sae-jax: {error}. {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def main() -> None:
    cli.owns_process = True
    status = execute(sys.argv[1:])
    if status > 128:
        # A stop may leave threads at work, for which Python, BLAS and XLA would all wait.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # Otherwise Python searches all objects for garbage several times as it exits.
    sys.exit(status)
