"""The commands that train nothing."""

from collections.abc import Sequence

from sae_jax.cli import compilation_cache, flags
from sae_jax.cli.apply import apply
from sae_jax.cli.help import Flag, Groups
from sae_jax.cli.run import close
from sae_jax.data import Source
from sae_jax.errors import UsageError
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.model import load
from sae_jax.studies.runs import conclude

_VIEW = Flag("view", "0 or 1: the view that a correlate model encodes.", str, "0")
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


def groups_of(name: str) -> Groups:
    return {"Flags": _FLAGS[name]} if name in _FLAGS else {}


def run_tool(name: str, operands: str, arguments: Sequence[str]) -> int:
    words = flags.parse(values := flags.define(groups_of(name)), arguments)
    if len(words) != len(operands.split()):
        raise UsageError(f"usage: sae-jax {name} {operands}".strip())
    if name == "presets":
        return _list_presets()
    if name == "report":
        return close(conclude(RunFolder(words[0]), report=True), drawn=True)
    if name == "export":
        print("Wrote", *load(words[0], values.plugin).export(words[1]), sep="\n  ")
        return 0
    if values.view not in ("0", "1"):
        raise UsageError(f"--view={values.view} is not possible: give 0 or 1.")
    source = Source(words[1], **{flag.name: getattr(values, flag.name) for flag in flags.READING})
    model = load(words[0], values.plugin)
    compilation_cache.enable()
    return apply(model, source, words[2], int(values.view))
