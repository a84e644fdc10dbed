"""Write what is generated from the settings: python -m experiments.settings_page."""

import json
from pathlib import Path

from sae_jax.cli import help, tools
from sae_jax.cli.flags import run_groups, setting_groups
from sae_jax.cli.main import TOOLS
from sae_jax.settings import show
from sae_jax.studies import SUMMARIES, study_named

_HEAD = """# Settings

Generated from the code by `python -m experiments.settings_page`. `auto` is
chosen from the data; each model's `model.json` records the outcome. Scans over *traced* settings
share one compilation. `--flagfile=FILE` reads flags from a file, one a line.
"""


def page() -> str:
    studies, shared = [study_named(name) for name in SUMMARIES], dict[str, dict[str, str]]()
    for study in studies:
        for title, group in run_groups(study).items():
            shared.setdefault(title, {}).update({flag.name: flag.help for flag in group})
    shared["Trials"]["preset"] = "A named set of settings."
    lines = [_HEAD, "## Flags of a run", "", "| Group | Flag | Meaning |", "| --- | --- | --- |"]
    for title, group in shared.items():
        for row, (name, meaning) in enumerate(group.items()):
            lines.append(f"| {'' if row else title} | `--{name}` | {meaning} |")
    for study in studies:
        lines += ["", f"## {study.name}", ""]
        lines += ["| Step | Setting | Default | Meaning | Values | Traced |", "| --- " * 6 + "|"]
        for step, specs in study.settings.by_step().items():
            for row, s in enumerate(specs):
                cells = "" if row else step, f"`{s.name}`", show(s.default), s.help, s.allowed
                lines.append(f"| {' | '.join(cells)} | {'yes' if s.traced else ''} |")
    return "\n".join(lines)


def flag_listing() -> str:
    studies = map(study_named, SUMMARIES)
    groups = {s.name: {**run_groups(s), **setting_groups(s)} for s in studies}
    groups |= {name: tools.groups_of(name) for name in TOOLS}
    return json.dumps({name: help.described(own) for name, own in groups.items()}, indent=1)


FILES = {Path(__file__).parents[1] / "docs/settings.md": page, help.LISTING: flag_listing}

if __name__ == "__main__":
    for path, text in FILES.items():
        path.write_text(text() + "\n", encoding="utf-8")
