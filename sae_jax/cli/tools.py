"""The commands that train nothing."""

from collections.abc import Sequence

from sae_jax.cli import compilation_cache, flags
from sae_jax.cli.apply import apply
from sae_jax.cli.run import close
from sae_jax.data import Source
from sae_jax.errors import UsageError
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.model import load
from sae_jax.studies.runs import conclude

_VIEW = flags.Flag("view", "0 or 1: the view that a correlate model encodes.", str, "0")
_FLAGS = {
    "apply": [_VIEW, flags.PLUGIN, *flags.READING],
    "report": [flags.PLUGIN],
    "export": [flags.PLUGIN],
}


def _list_presets() -> int:
    for study in map(study_named, SUMMARIES):
        for name, preset in study.presets.items():
            print(f"{study.name:<10}{name:<20}{preset.about}: {preset.score}; {preset.time}")
    return 0


def run_tool(
    name: str, operands: str, summary: str, arguments: Sequence[str], *, wants_help: bool
) -> int:
    usage, groups = f"{name} {operands}".strip(), {"Flags": _FLAGS[name]} if name in _FLAGS else {}
    if wants_help:
        print(flags.help_text(usage, summary, groups))
        return 0
    words = flags.parse(values := flags.define(groups), arguments)
    if len(words) != len(operands.split()):
        raise UsageError(f"usage: sae-jax {usage}")
    if name == "presets":
        return _list_presets()
    if name == "report":
        return close(conclude(RunFolder(words[0]), report=True), drawn=True)
    if name == "export":
        print("Wrote", *load(words[0], values.plugin).export(words[1]), sep="\n  ")
        return 0
    if values.view not in ("0", "1"):
        raise UsageError(f"--view={values.view} is not possible: give 0 or 1.")
    compilation_cache.enable()
    source = Source(words[1], **{flag.name: getattr(values, flag.name) for flag in flags.READING})
    return apply(load(words[0], values.plugin), source, words[2], int(values.view))
