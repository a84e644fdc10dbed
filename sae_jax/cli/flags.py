"""A study's flags, derived from its settings."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from absl import flags

from sae_jax.errors import UsageError
from sae_jax.settings import show, specs
from sae_jax.studies.study import Study


def define_decimal(values: flags.FlagValues) -> None:
    flags.DEFINE_enum("decimal", None, ["point", "comma"], "Decimal mark of a CSV.", values)


def _define_run_flags(study: Study, values: flags.FlagValues) -> None:
    on: dict[str, Any] = {"flag_values": values}
    data = "digits, mnist, fashion_mnist, cifar10, cifar100, tfds:NAME, or a path."
    flags.DEFINE_string("data", "digits", data, **on)
    if study.metric != "accuracy":
        flags.DEFINE_string("data2", None, "File with the second view.", **on)
    flags.DEFINE_string("label", None, "Column of a CSV that holds the label.", **on)
    flags.DEFINE_string("image_size", None, "Resize images to SIDE or HEIGHT:WIDTH.", **on)
    define_decimal(values)
    flags.DEFINE_string("preset", None, f"One of {', '.join(study.presets)}.", **on)
    flags.DEFINE_list("only", [], "Run just these trials of the preset.", **on)
    scan = "NAME=V1,V2, or NAME= with lin(LOW,HIGH,N), log(LOW,HIGH,N) or range(N). Repeatable."
    flags.DEFINE_multi_string("scan", [], scan, **on)
    flags.DEFINE_integer("random", None, "Draw N points of the scan.", lower_bound=1, **on)
    flags.DEFINE_string("out", None, "The run's folder; the same command resumes it.", **on)
    flags.DEFINE_bool("baseline", True, f"Also run the baseline: {study.baseline}.", **on)
    flags.DEFINE_bool("report", True, "Draw the figures and report.html.", **on)
    flags.DEFINE_bool("x64", False, "Compute in float64.", **on)
    if study.name == "features":
        check = "Compare the sparse cost's gradient with finite differences first."
        flags.DEFINE_bool("check_gradient", False, check, **on)
    flags.DEFINE_integer("chunk", None, "Trials to vmap on each device.", lower_bound=1, **on)
    flags.DEFINE_float("checkpoint_seconds", 60, "Time between checkpoints.", lower_bound=0, **on)
    flags.DEFINE_integer("task_index", None, "This job's number in an array, from 0.", **on)
    flags.DEFINE_integer("task_count", None, "Number of jobs in the array.", lower_bound=1, **on)
    flags.DEFINE_bool("distributed", False, "Join other hosts through jax.distributed.", **on)
    flags.DEFINE_string("coordinator", None, "HOST:PORT of the first of those hosts.", **on)


def study_flags(study: Study) -> flags.FlagValues:
    values = flags.FlagValues()
    _define_run_flags(study, values)
    for spec in specs(study.settings).values():
        if spec.kind is bool:
            flags.DEFINE_bool(spec.name, spec.default, spec.help, values)
        else:
            choices = f" One of {', '.join(spec.choices)}." if spec.choices else ""
            flags.DEFINE_string(spec.name, show(spec.default), spec.help + choices, values)
    return values


def parse(values: flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Fill `values`, and return the arguments that are not flags."""
    try:
        return values(["sae-jax", *arguments])[1:]
    except flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}\nSee --help for the flags.") from None


def given_settings(study: Study, values: flags.FlagValues) -> dict[str, Any]:
    """The settings that the command line names, and that therefore override a preset."""
    return {
        name: spec.parse(str(values[name].value))
        for name, spec in specs(study.settings).items()
        if values[name].present
    }


def help_text(study: Study, values: flags.FlagValues) -> str:
    lines = [f"usage: sae-jax {study.name} [flags]", "", f"{study.summary.capitalize()}.", ""]
    width = min(100, shutil.get_terminal_size().columns)
    for name in values:
        flag = values[name]
        shown = f"--[no]{name}" if flag.boolean else f"--{name}"
        default = "" if flag.default in (None, []) else f" [{show(flag.default)}]"
        text = f"  {shown:<25} {flag.help}{default}"
        lines.append(textwrap.fill(text, max(width, 60), subsequent_indent=" " * 28))
    return "\n".join([*lines, f"  {'--flagfile':<25} Read flags from a file, one a line."])
