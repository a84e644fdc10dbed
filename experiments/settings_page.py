"""Print the reference of settings: python -m experiments.settings_page > docs/settings.md."""

from sae_jax.cli.flags import study_flags
from sae_jax.settings import show, specs
from sae_jax.studies import STUDIES

_HEAD = """# Settings

Generated from the code by `python -m experiments.settings_page > docs/settings.md`. `auto` is
chosen from the data; each model's `model.json` records the outcome. Scans over *traced* settings
share one compilation. `--flagfile=FILE` reads flags from a file, one a line.
"""


def page() -> str:
    shared = {
        name: values[name].help
        for study in reversed(STUDIES.values())
        for values in [study_flags(study)]
        for name in values
        if name not in specs(study.settings)
    }
    shared |= {"preset": "A named set of settings.", "baseline": "Also run the study's baseline."}
    lines = [_HEAD, "## Flags of a run", "", "| Flag | Meaning |", "| --- | --- |"]
    lines += [f"| `--{name}` | {meaning} |" for name, meaning in shared.items()]
    for study in STUDIES.values():
        lines += ["", f"## {study.name}", "", "| Setting | Default | Meaning | Values | Traced |"]
        lines.append("| --- | --- | --- | --- | --- |")
        for s in specs(study.settings).values():
            traced = "yes" if s.traced else ""
            lines.append(f"| `{s.name}` | {show(s.default)} | {s.help} | {s.allowed} | {traced} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
