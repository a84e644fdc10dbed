"""Print the reference of settings: python -m experiments.settings_page > docs/settings.md."""

from sae_jax.cli.flags import run_groups
from sae_jax.settings import show
from sae_jax.studies import SUMMARIES, study_named

_HEAD = """# Settings

Generated from the code by `python -m experiments.settings_page > docs/settings.md`. `auto` is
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


if __name__ == "__main__":
    print(page())
