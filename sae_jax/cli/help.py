"""What `--help` shows. It needs no JAX, since flags.json lists the flags of every command."""

import json
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

LISTING = Path(__file__).with_name("flags.json")


class Flag(NamedTuple):
    name: str
    help: str
    kind: type = str
    """`list` is names between commas, and `tuple` a flag that may be repeated."""
    default: bool | float | str | None = None

    @property
    def described(self) -> tuple[str, str]:
        """The flag as it is written, and its help."""
        default = str(self.default).lower() if self.kind is bool else self.default
        about = self.help if self.default is None else f"{self.help} [{default}]"
        about += " Repeatable." if self.kind is tuple else ""
        return f"--[no]{self.name}" if self.kind is bool else f"--{self.name}", about


Groups = Mapping[str, Sequence[Flag]]
Descriptions = Mapping[str, Mapping[str, str]]
"""The help of each flag, by the title of its group and then by its name."""


def described(groups: Groups) -> Descriptions:
    return {title: dict(flag.described for flag in group) for title, group in groups.items()}


def help_text(command: str, operands: str, summary: str, groups: Descriptions | None = None) -> str:
    groups = groups or json.loads(LISTING.read_text(encoding="utf-8"))[command]
    usage = f"usage: sae-jax {command} {operands}".strip()
    lines = [usage, "", f"{summary[0].upper()}{summary[1:]}."]
    width = max(60, min(100, shutil.get_terminal_size().columns))
    for title, group in groups.items():
        lines += ["", f"{title}:"]
        for name, about in group.items():
            lines.append(textwrap.fill(f"  {name:<25} {about}", width, subsequent_indent=" " * 28))
    if groups:
        lines += ["", "--flagfile=FILE reads flags from a file, one a line."]
    return "\n".join(lines)
