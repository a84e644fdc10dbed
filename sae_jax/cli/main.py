"""The `sae-jax` program. It imports JAX only once the flags are known to be good."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from absl.flags import FlagValues

import sae_jax
from sae_jax.cli import flags
from sae_jax.engine import grid
from sae_jax.errors import UsageError
from sae_jax.studies import STUDIES
from sae_jax.studies.study import Study

_TOOLS = {
    "presets": "each preset with its study, score and run time",
    "report DIR": "rebuild a run's figures and report from what is stored",
    "apply MODEL INPUT OUTPUT.npz": "features and predictions for new examples",
}
_HELP_FLAGS = {"--help", "-h", "-help", "--helpfull", "--helpshort"}


def _usage() -> str:
    commands = {f"{name} [flags]": study.summary for name, study in STUDIES.items()} | _TOOLS
    lines = [f"  sae-jax {command:<29} {summary}" for command, summary in commands.items()]
    return "\n".join(
        [str(sae_jax.__doc__), "", *lines, "", "sae-jax STUDY --help lists its flags."]
    )


def _list_presets() -> int:
    for study in STUDIES.values():
        for name, preset in study.presets.items():
            print(f"{study.name:<10}{name:<20}{preset.about}: {preset.score}; {preset.time}")
    return 0


def _study(study: Study, arguments: Sequence[str]) -> int:
    values = flags.study_flags(study)
    if _HELP_FLAGS.intersection(arguments):
        print(flags.help_text(study, values))
        return 0
    if stray := flags.parse(values, arguments):
        raise UsageError(f"{stray[0]!r} is not a flag. Write flags as --name=value.")
    given, axes = flags.given_settings(study, values), grid.parse_scans(study.settings, values.scan)
    points = grid.points(axes, values.random, times=len(study.rows(values.preset, values.only)))
    trials = study.trials(values.preset, values.only, given, points)
    as_json = study.settings(**given).to_json()
    recorded = {name: as_json[name] for name in given}

    from sae_jax.cli.run import run_study

    command = {"preset": values.preset, "flags": recorded, "scanned": list(axes)}
    return run_study(study, values, trials, command)


def _tool(name: str, arguments: Sequence[str]) -> int:
    usage = next((usage for usage in _TOOLS if usage.split()[0] == name), None)
    if usage is None:
        raise UsageError(f"There is no command {name!r}.\n\n{_usage()}")
    if _HELP_FLAGS.intersection(arguments):
        print(f"usage: sae-jax {usage}\n\n{_TOOLS[usage]}")
        return 0
    values = FlagValues()
    flags.define_decimal(values)
    words = flags.parse(values, arguments)
    if len(words) != len(usage.split()) - 1:
        raise UsageError(f"usage: sae-jax {usage}")
    if name == "presets":
        return _list_presets()
    if name == "apply":
        from sae_jax.cli.apply import apply

        return apply(words[0], words[1], words[2], values.decimal)

    from sae_jax.cli.run import conclude
    from sae_jax.storage.runs import RunFolder

    folder = RunFolder(Path(words[0]))
    folder.config()
    return conclude(folder)


def execute(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    command, *rest = arguments or ["--help"]
    try:
        if command in {*_HELP_FLAGS, "help", "--version"}:
            print(f"sae-jax {sae_jax.__version__}" if command == "--version" else _usage())
            return 0
        return _study(STUDIES[command], rest) if command in STUDIES else _tool(command, rest)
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
    sys.exit(execute(sys.argv[1:]))
