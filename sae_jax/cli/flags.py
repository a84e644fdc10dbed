"""A command's flags, in the groups that `--help` shows. A study's derive from its settings."""

from collections.abc import Iterable

from absl import flags

from sae_jax.cli.help import Flag, Groups
from sae_jax.errors import UsageError
from sae_jax.settings import SettingSpec, Value, show
from sae_jax.studies.study import AnyStudy

PLUGIN = Flag("plugin", "A Python file with your own learners, objectives or encoders.", tuple)
READING = (
    Flag("id", "The column that names each row."),
    Flag("columns", "Use only these columns, or this array.", list),
    Flag("transpose", "The samples are in columns.", bool),
    Flag("header", "Whether a table starts with its columns' names.", bool),
    Flag("decimal", "A table's decimal mark: point or comma."),
    Flag("encoding", "A table's text encoding, if it is not UTF-8."),
)
HARVESTING = (
    Flag("model", "A Hugging Face name or folder, whose activations on the data are taken."),
    Flag("hook", "Its modules, such as h.2 or h.2.mlp:input; by default, the middle layer.", list),
    Flag("tokens", "The most tokens to take.", int),
    Flag("context", "The length of a sequence; by default 128, or 512 for pooled rows.", int),
    Flag("pool", "One row for each text or image: the mean of its tokens, or the first."),
    Flag("dtype", "float16 or float32; by default float16, but float32 for pooled rows."),
)
_LEARN_ONLY = (
    Flag("target", "The module whose output a transcoder predicts; by default, from its input."),
    Flag("shards", "Where the activations are kept; by default, beside the run's folder."),
)
_VIEWS = (
    Flag("data2", "File with the second view."),
    Flag("views", "Every view, as PATH or NAME=PATH, in place of data and data2.", list),
)
_SOURCE = Flag(
    "data",
    "digits, mnist, fashion_mnist, cifar10, cifar100, tfds:NAME, a path, gs://... or s3://...",
    default="digits",
)
_DATA = (
    Flag("sheet", "A table about the samples, joined by id, with their labels or groups."),
    Flag("label", "The column that holds the label."),
    Flag("include", "These columns are features, whatever they look like.", list),
    Flag("ignore", "Use all columns but these.", list),
    Flag("group", "Rows that share this column's value stay in one split."),
    *READING,
    Flag("image_size", "Resize images to SIDE or HEIGHT:WIDTH."),
    Flag("test_folds", "Hold each row out once, in K folds; automatic for small data.", int),
)
_ADJUSTING = (
    Flag("confounds", "Columns whose linear effect is removed from every view.", list),
    Flag("transform", "log for counts, or clr for compositions; NAME=log for one view.", list),
)
_TRIALS = (
    Flag("only", "Run just these trials of the preset.", list),
    Flag("scan", "NAME=V1,V2, or NAME= with lin(LOW,HIGH,N), log(LOW,HIGH,N) or range(N).", tuple),
    Flag("random", "Draw N points of the scan, by the seed.", int),
    PLUGIN,
    Flag("baseline", "Also run the plain methods on each trial's task.", bool, True),
    Flag("x64", "Compute in float64.", bool, False),
)
_OUTPUT = (
    Flag("out", "The run's folder or bucket address; the same command resumes it."),
    Flag("report", "Draw the figures and report.html.", bool, True),
    Flag("tensorboard", "Write curves to the run's folder as they train.", bool, False),
    Flag("checkpoint_seconds", "Time between checkpoints.", float, 60),
    Flag("mix_code", "Add trials to a run that other code made.", bool, False),
)
_JOBS = (
    Flag("chunk", "Trials to vmap on each device.", int),
    Flag("task_index", "This job's number in an array, from 0.", int),
    Flag("task_count", "Number of jobs in the array.", int),
    Flag("distributed", "Join other hosts through jax.distributed.", bool, False),
    Flag("coordinator", "HOST:PORT of the first of those hosts."),
)


def run_groups(study: AnyStudy) -> Groups:
    """The flags that are not settings."""
    checks = [Flag(name, str(check.__doc__), bool, False) for name, check in study.checks.items()]
    return {
        "Data": [_SOURCE, *_VIEWS * study.paired, *_DATA, *_ADJUSTING * study.takes_confounds],
        **({"Activations": [*HARVESTING, *_LEARN_ONLY]} if study.reads_activations else {}),
        "Trials": [Flag("preset", f"One of {', '.join(study.presets)}."), *_TRIALS, *checks],
        "Output": _OUTPUT,
        "Devices and jobs": _JOBS,
    }


def _setting_flag(spec: SettingSpec) -> Flag:
    about = spec.help + (f" One of {', '.join(spec.choices)}." if spec.choices else "")
    if spec.kind is bool:
        return Flag(spec.name, about, bool, None if spec.default is None else bool(spec.default))
    return Flag(spec.name, about, str, show(spec.default))


def setting_groups(study: AnyStudy) -> Groups:
    return {step: [*map(_setting_flag, specs)] for step, specs in study.settings.by_step().items()}


def define(groups: Groups) -> flags.FlagValues:
    values = flags.FlagValues()
    for name, about, kind, default in (flag for group in groups.values() for flag in group):
        if name in values:
            raise UsageError(f"A plug-in's setting cannot be named {name}: that flag is taken.")
        if kind is bool:
            flags.DEFINE_bool(name, None if default is None else bool(default), about, values)
        elif kind is list:
            flags.DEFINE_list(name, [], about, values)
        elif kind is tuple:
            flags.DEFINE_multi_string(name, [], about, values)
        elif kind is int:
            least = 0 if name in ("task_index", "trial") else 1
            flags.DEFINE_integer(name, None, about, least, None, values)
        elif kind is float:
            flags.DEFINE_float(name, str(default), about, 0, None, values)
        else:
            flags.DEFINE_string(name, None if default is None else str(default), about, values)
    return values


def parse(
    values: flags.FlagValues, arguments: Iterable[str], *, known_only: bool = False
) -> list[str]:
    """Fill `values`, and return the arguments that are not flags."""
    try:
        return values(["sae-jax", *arguments], known_only)[1:]
    except flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}\nSee --help for the flags.") from None


def given_settings(study: AnyStudy, values: flags.FlagValues) -> dict[str, Value]:
    """The settings that the command line names, and that therefore override a preset."""
    specs = study.settings.specs().items()
    return {
        name: spec.parse(str(values[name].value)) for name, spec in specs if values[name].present
    }
