"""The commands that train nothing."""

import dataclasses
import sys
import threading
from collections.abc import Sequence

import jax
from absl.flags import FlagValues

from sae_jax.cli import compilation_cache, flags
from sae_jax.cli.apply import apply
from sae_jax.cli.help import Flag, Groups
from sae_jax.cli.run import print_results, run_until_signal
from sae_jax.data import Data, ImageSchema, JoinedSchema, Schema, SelectedArray, Source, TableSchema
from sae_jax.engine.progress import Progress
from sae_jax.errors import UsageError, printable
from sae_jax.reporting.results import Results
from sae_jax.storage import files
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.model import Model, load
from sae_jax.studies.runs import open_run, trial_title, write_outputs

_VIEW = Flag("view", "The view that a correlate model encodes, by name or from 0.", str, "0")
_TRIAL = Flag("trial", "The trial of a run to take, in place of the selected one.", int)
_SCORING = (
    Flag("sheet", "A table about the samples, joined by id, with their labels or confounds."),
    Flag("label", "The column with the true labels, against which the model is then scored."),
    Flag("data2", "The true second view, against which a mapping is then scored."),
    Flag("group", "Rows that share this column's value count as one in the score's interval."),
)
_TEXT_FLAGS = [flag for flag in flags.READING if flag.name in ("columns", "header", "encoding")]
_FLAGS = {
    "harvest": [
        Flag("data", "Text files, a table with a column of texts, or images."),
        *flags.HARVESTING,
        *_TEXT_FLAGS,
        Flag("out", "The folder for the shards; the same command resumes it."),
    ],
    "apply": [_TRIAL, _VIEW, *_SCORING, flags.PLUGIN, *flags.READING],
    "browse": [
        _TRIAL,
        Flag("data", "The rows to show; by default, those of the run."),
        Flag("label", "A column to show beside each example."),
        Flag("out", "The page; by default units.html, in the run's folder or in this one."),
        flags.PLUGIN,
        *flags.READING,
    ],
    "units": [
        _TRIAL,
        Flag("top", "Units to show for each token; by default 5.", int),
        flags.PLUGIN,
    ],
    "report": [flags.PLUGIN],
    "export": [_TRIAL, Flag("to", "saelens or circuit-tracer.", str, "saelens"), flags.PLUGIN],
}


def _list_presets() -> None:
    for study in map(study_named, SUMMARIES):
        for name, preset in study.presets.items():
            print(f"{study.name:<10}{name:<20}{preset.about}: {preset.score}; {preset.time}")


def groups_of(name: str) -> Groups:
    return {"Flags": _FLAGS[name]} if name in _FLAGS else {}


def _harvest(values: FlagValues, stop: threading.Event) -> int:
    from sae_jax.harvesting.harvest import harvest

    if not values.data:
        raise UsageError("Give --data: the texts or images for the model to read.")
    folder = harvest(**values.flag_values_dict(), check_stop=Progress(stop=stop).raise_if_stopped)
    print(f"The shards are in {printable(str(folder))}. Give that folder to learn, as --data.")
    return 0


def _open_model(path: str, values: FlagValues) -> tuple[Model, Results | None, str]:
    """The model, the run's results if `path` is a run, and a sentence that says which trial."""
    model = load(path, values.plugin, trial=values.trial)
    compilation_cache.enable()  # It must come after `load`, which registers any plug-ins.
    if not RunFolder(path).started:
        return model, None, f"The dictionary in {path}."
    results = open_run(path).stored
    others = " --trial=N takes another." * (len(results.config["trials"]) > 1)
    print(printable(title := trial_title(results, values.trial)) + others, file=sys.stderr)
    return model, results, title


def _select_array(place: Data | SelectedArray, schema: Schema) -> Data | SelectedArray:
    """Choose the array or column of vectors that the model was trained on, if there was one."""
    if isinstance(place, SelectedArray) or not (vector := getattr(schema, "vector", None)):
        return place
    return SelectedArray(place, vector)


def _columns_differ(ours: Schema, theirs: Schema) -> bool:
    is_named = isinstance(ours, TableSchema) and ours.named
    return ours.shape != theirs.shape or (is_named and ours.names != theirs.names)  # type: ignore[union-attr]


def _source(data: Data, values: FlagValues, given: Sequence[Flag]) -> Source:
    return Source(data, **{flag.name: getattr(values, flag.name) for flag in given})


def _browse(path: str, values: FlagValues) -> None:
    model, run, title = _open_model(path, values)
    if not (study := study_named(model.study)).reads_activations:
        raise UsageError(f"A {model.study} model has no units to browse.")
    if not (place := values.data or (run and run.config["data"]["source"])) or place == "the data":
        raise UsageError("Give --data: the rows to show the units on.")
    schema = model.schema()
    size = schema.shape[:2] if getattr(schema, "resized", False) else None
    source = _source(place, values, flags.READING)
    source = dataclasses.replace(source, label=values.label, image_size=size)
    if isinstance(schema, JoinedSchema):
        places = schema.places(place).items()
        views = {name: _select_array(own, schema.views[name]) for name, own in places}
        source = dataclasses.replace(source, data="digits", views=views)
    elif not source.columns:
        source = dataclasses.replace(source, data=_select_array(place, schema))
    data = study.load(source, None, ["patch_size"] * isinstance(schema, ImageSchema))
    read = len(model.schemas) if model.predictor.joins_views else 1
    if any(map(_columns_differ, model.schemas[:read], data.schemas, strict=False)):
        raise UsageError(f"{place} has other columns than the model's. Choose them with --columns.")
    if values.out or not run:
        files.refuse_foreign(target := files.local_path(values.out or "units.html"))
    with jax.enable_x64(model.x64):
        ((name, page),) = study.pages(model.predictor, data, title, lambda _: None).items()
    if run and not values.out:
        run.folder.write_derived(name, page)
        run.folder.raise_deferred()
    else:
        with files.output_file(target) as scratch:
            scratch.write_bytes(page)
    print(f"Units: {values.out or (run.folder.path / name if run else name)}")


def _list_units(model: Model, text: str, most: int) -> None:
    found = [(repr(token), codes) for token, codes in model.units(text)]
    width = min(24, max(len(token) for token, _ in found))
    for token, codes in found:
        cells = (f"{unit:>6}: {value:<7.3g}" for unit, value in [*codes.items()][:most])
        print(token.ljust(width), *cells)


def run_tool(name: str, operands: str, arguments: Sequence[str]) -> int:
    words = flags.parse(values := flags.define(groups_of(name)), arguments)
    if len(words) != len(operands.split()):
        raise UsageError(f"usage: sae-jax {name} {operands}".strip())
    match name:
        case "harvest":
            stopped = "Stopped. The same command continues the harvest."
            return run_until_signal(lambda stop: _harvest(values, stop), stopped)
        case "report":
            return print_results(write_outputs(RunFolder(words[0]), report=True), has_report=True)
        case "presets":
            _list_presets()
        case "browse":
            _browse(words[0], values)
        case "export":
            model, *_ = _open_model(words[0], values)
            print("Wrote", *model.export(words[1], values.to), sep="\n  ")
        case "units":
            _list_units(_open_model(words[0], values)[0], words[1], values.top or 5)
        case "apply":
            model, *_ = _open_model(words[0], values)
            source = _source(words[1], values, [*flags.READING, *_SCORING])
            apply(model, source, words[2], model.view_number(values.view))
    return 0
