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
from sae_jax.cli.run import close, stop_on_signal
from sae_jax.data import Data, ImageSchema, JoinedSchema, Schema, SelectedArray, Source, TableSchema
from sae_jax.engine.progress import Interrupted, Progress
from sae_jax.errors import UsageError, printable
from sae_jax.reporting.results import Results
from sae_jax.storage import files
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.model import Model, load
from sae_jax.studies.runs import conclude, open_run, which_trial

_VIEW = Flag("view", "The view that a correlate model encodes, by name or from 0.", str, "0")
_TRIAL = Flag("trial", "The trial of a run to take, in place of the selected one.", int)
_ABOUT = (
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
    "apply": [_TRIAL, _VIEW, *_ABOUT, flags.PLUGIN, *flags.READING],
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


def _list_presets() -> int:
    for study in map(study_named, SUMMARIES):
        for name, preset in study.presets.items():
            print(f"{study.name:<10}{name:<20}{preset.about}: {preset.score}; {preset.time}")
    return 0


def groups_of(name: str) -> Groups:
    return {"Flags": _FLAGS[name]} if name in _FLAGS else {}


def _harvest(values: FlagValues) -> int:
    from sae_jax.harvesting.harvest import harvest

    if not values.data:
        raise UsageError("Give --data: the texts or images for the model to read.")
    stop, given = Progress(stop=threading.Event()), values.flag_values_dict()
    with stop_on_signal(stop.stop) as signals:
        try:
            folder = harvest(**given, heed=stop.raise_if_stopped)
        except Interrupted:
            print("Stopped. The same command continues the harvest.", file=sys.stderr)
            return 128 + signals[0]
    print(f"The shards are in {printable(str(folder))}. Give that folder to learn, as --data.")
    return 0


def _taken(path: str, values: FlagValues) -> tuple[Model, Results | None, str]:
    """The model, its run if `path` is one, and which trial of that it is."""
    model = load(path, values.plugin, trial=values.trial)
    compilation_cache.enable()  # It has to know of the plug-ins, which `load` brings.
    if not RunFolder(path).started:
        return model, None, f"The dictionary in {path}."
    results = open_run(path).stored
    others = " --trial=N takes another." * (len(results.config["trials"]) > 1)
    print(printable(title := which_trial(results, values.trial)) + others, file=sys.stderr)
    return model, results, title


def _picked(place: Data | SelectedArray, schema: Schema) -> Data | SelectedArray:
    vector = getattr(schema, "vector", None)
    return (
        SelectedArray(place, vector) if vector and not isinstance(place, SelectedArray) else place
    )


def _differ(ours: Schema, theirs: Schema) -> bool:
    is_named = isinstance(ours, TableSchema) and ours.named
    return ours.shape != theirs.shape or (is_named and ours.names != theirs.names)  # type: ignore[union-attr]


def _browse(path: str, values: FlagValues, reading: dict[str, object]) -> int:
    model, run, title = _taken(path, values)
    if not (study := study_named(model.study)).takes_models:
        raise UsageError(f"A {model.study} model has no units to browse.")
    if not (place := values.data or (run and run.config["data"]["source"])) or place == "the data":
        raise UsageError("Give --data: the rows to show the units on.")
    schema = model.schema()
    size = schema.shape[:2] if getattr(schema, "resized", False) else None
    source = Source(place, label=values.label, image_size=size, **reading)  # type: ignore[arg-type]
    if isinstance(schema, JoinedSchema):
        places = schema.places(place).items()
        views = {name: _picked(own, schema.views[name]) for name, own in places}
        source = dataclasses.replace(source, data="digits", views=views)
    elif not source.columns:
        source = dataclasses.replace(source, data=_picked(place, schema))
    data = study.load(source, None, ["patch_size"] * isinstance(schema, ImageSchema))
    read = len(model.schemas) if model.predictor.joins_views else 1
    if any(map(_differ, model.schemas[:read], data.schemas, strict=False)):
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
    return 0


def _list_units(model: Model, text: str, most: int) -> int:
    found = [(repr(token), codes) for token, codes in model.units(text)]
    width = min(24, max(len(token) for token, _ in found))
    for token, codes in found:
        cells = (f"{unit:>6}: {value:<7.3g}" for unit, value in [*codes.items()][:most])
        print(token.ljust(width), *cells)
    return 0


def run_tool(name: str, operands: str, arguments: Sequence[str]) -> int:
    words = flags.parse(values := flags.define(groups_of(name)), arguments)
    if len(words) != len(operands.split()):
        raise UsageError(f"usage: sae-jax {name} {operands}".strip())
    if name == "presets":
        return _list_presets()
    if name == "harvest":
        return _harvest(values)
    if name == "report":
        return close(conclude(RunFolder(words[0]), report=True), drawn=True)
    if name == "export":
        print("Wrote", *_taken(words[0], values)[0].export(words[1], values.to), sep="\n  ")
        return 0
    if name == "units":
        return _list_units(_taken(words[0], values)[0], words[1], values.top or 5)
    reading = {flag.name: getattr(values, flag.name) for flag in flags.READING}
    if name == "browse":
        return _browse(words[0], values, reading)
    model = _taken(words[0], values)[0]
    reading |= {flag.name: getattr(values, flag.name) for flag in _ABOUT}
    return apply(model, Source(words[1], **reading), words[2], model.view_number(values.view))
