"""`sae_jax.harvest`: save a model's activations on a corpus as a folder of shards."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import filelock
from tqdm import tqdm

from sae_jax.data import Data, SelectedArray, Source
from sae_jax.data.source import split_name
from sae_jax.engine.progress import Progress
from sae_jax.engine.tasks import Cost, NoConfig, host_stage
from sae_jax.errors import UsageError, flag, printable
from sae_jax.harvesting import corpus, process, remote
from sae_jax.harvesting.request import HarvestPlan, HarvestRequest
from sae_jax.kernels.batches import ProgressCallback
from sae_jax.storage import files

_RECORD, _LOCK = "harvest.json", ".lock"


def _read_record(folder: Path, identity: dict[str, object]) -> dict[str, object]:
    """The record of this harvest, if it has begun. A folder with anything else is refused."""
    if not (folder / _RECORD).is_file():
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise UsageError(f"{folder} holds other files and no harvest. Name a new folder.")
        return {}
    record = files.read_json(folder / _RECORD)
    if changed := [name for name in identity if record.get(name) != identity[name]]:
        what = "other data" if changed == ["digest"] else f"another {flag(changed[0])}"
        raise UsageError(f"{folder} holds a harvest with {what}. Name a new folder.")
    return record


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder, so that one job of an array harvests while the others wait."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / _LOCK):
            yield
    finally:
        if not (folder / _RECORD).exists():  # A refused harvest must leave nothing behind.
            (folder / _LOCK).unlink(missing_ok=True)
            if is_new:
                with contextlib.suppress(OSError):
                    folder.rmdir()


@host_stage
def take_activations(_: NoConfig, __: ProgressCallback) -> None:
    """Labels the progress bar. The work itself is done in the model's process."""


def _follow(plan: HarvestPlan, work: Iterator[int], folder: Path, *, verbose: bool) -> None:
    """Run the harvest to its end, and show its size and progress."""
    hooks, size = " and ".join(plan.hooks), tqdm.format_sizeof(plan.size, "B")
    line = f"Taking {plan.rows:,} rows at {hooks}, on {plan.device}: about {size} in {folder}."
    if verbose:
        print(printable(line), file=sys.stderr)
    with contextlib.closing(Progress(verbose)) as progress:
        progress.begin([task := take_activations(NoConfig(), cost=Cost(plan.tokens))])
        for tokens in itertools.accumulate(work):
            progress.update(task, tokens / plan.tokens)


def harvest(
    model: str | os.PathLike[str],
    data: Data | Sequence[str],
    out: str | os.PathLike[str] | None = None,
    *,
    hook: str | Sequence[str] = (),
    tokens: int | None = None,
    context: int | None = None,
    pool: str | None = None,
    dtype: str | None = None,
    verbose: bool = True,
    check_stop: Callable[[], None] = lambda: None,
    **reading: object,
) -> Path:
    """Run a Hugging Face model on texts or images, and save its activations for `learn`.

    The activations are written as Arrow shards, beside the tokens or the pictures that they came
    from. The same call continues an interrupted harvest, and returns at once for a finished one.
    The model runs in a second process, and needs the `harvest` extra: PyTorch and transformers.

    Args:
        model: A model's name on Hugging Face, or its folder.
        data: Text files, a table with a column of texts, a list of texts, or images.
        out: The folder for the shards. The default is one in `runs/`, named after the arguments.
        hook: One or more modules of the base model, such as `"h.2"`. Their outputs are taken, or
            the input for `"MODULE:input"`. The default is the middle layer or, with `pool`, the
            last.
        tokens: The most tokens to take. The default is all.
        context: The length of a sequence, with its special tokens. The default is 128, or 512 with
            `pool`, but at most what the model takes.
        pool: `"mean"` or `"first"`, to save one row for each text or image and not for each token.
        dtype: `"float16"` or `"float32"`. The default is float16, but float32 for pooled rows.
        verbose: Whether to show the size of the shards, and progress.
        check_stop: A function that is called several times a second, and may raise to stop.
        **reading: How to read the data, such as `columns=["review"]` or `encoding="cp1252"`. These
            are the fields of `sae_jax.data.Source`.

    Returns:
        The folder of shards, which `sae_jax.run("learn", folder)` takes as its data.

    Raises:
        UsageError: If the model, a hook or the data cannot be used, if the shards would not fit on
            the disk, or if `out` holds anything but this harvest.
    """
    source, hooks = Source(data, **reading), hook.split(",") if isinstance(hook, str) else hook  # type: ignore[arg-type]
    # A folder's path is made absolute, since the shards may be used from another directory.
    name = str(Path(model).resolve()) if model and Path(model).is_dir() else os.fspath(model or "")
    request = HarvestRequest(name, source.name, tuple(hooks), tokens, context, pool, dtype)
    documents = corpus.read(source, by_line=bool(pool))
    identity = dataclasses.asdict(request) | {"hook": [*hooks], "digest": documents.digest()}
    del identity["data"]
    key = hashlib.sha256(files.to_json(identity).encode()).hexdigest()[:8]
    if (folder := files.local_path(out or f"runs/harvest-{key}")).is_file():
        raise UsageError(f"{folder} is a file. Name a folder for the shards.")
    with _locked(folder):
        record = _read_record(folder, identity)
        if record.get("shards") == len([*folder.glob("*.arrow")]):
            return folder
        files.remove_leftovers(folder)
        work = process.stream(
            remote.write_shards, request, documents, folder.resolve(), check_stop=check_stop
        )
        with contextlib.closing(work):
            plan = cast(HarvestPlan, next(work))
            if record.get("revision", plan.revision) != plan.revision:
                raise UsageError(f"{name} has changed since {folder} was begun. Name a new folder.")
            record = identity | {"revision": plan.revision}
            files.write_text(folder / _RECORD, files.to_json(record))
            _follow(plan, cast(Iterator[int], work), folder, verbose=verbose)
        record["shards"] = len([*folder.glob("*.arrow")])
        files.write_text(folder / _RECORD, files.to_json(record))
    return folder


Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class _HookPoint(NamedTuple):
    model: str | None
    hook: str | None
    """None stands for the model's default hook."""


def _as_list(names: Names) -> list[str]:
    if isinstance(names, str | os.PathLike):
        return [os.fspath(names)] if Path(names).is_dir() else os.fspath(names).split(",")
    return [os.fspath(name) for name in names or ()]


def _hook_points(models: list[str], hooks: list[str], target: str | None) -> dict[str, _HookPoint]:
    """Each view's model and hook, by the view's name."""
    if target is not None:
        if len(models) > 1 or len(hooks) > 1 or hooks == [target]:
            raise UsageError(
                f"A transcoder predicts its {flag('target')} from one other {flag('hook')} of one "
                f"{flag('model')}."
            )
        hooks = [*(hooks or [f"{target}:input"]), target]
    if len(models) < 2:
        if len({*hooks}) < len(hooks):
            raise UsageError(f"{flag('hook')} names a module twice.")
        model = next(iter(models), None)
        return {hook: _HookPoint(model, hook) for hook in hooks} or {"x": _HookPoint(model, None)}
    if len(hooks) not in (0, 1, len(models)):
        raise UsageError(f"Give one {flag('hook')} for all {len(models)} models, or one for each.")
    found = dict[str, _HookPoint]()
    for number, text in enumerate(models):
        name, model = (None, text) if Path(text).is_dir() else split_name(text)
        name = name or Path(model).resolve().name
        name = f"{name}_{number + 1}" if name in found else name
        found[name] = _HookPoint(model, hooks[number % len(hooks)] if hooks else None)
    return found


def harvested(
    source: Source,
    folder: str | os.PathLike[str] | None,
    check_stop: Callable[[], None],
    *,
    model: Names = None,
    hook: Names = None,
    target: str | None = None,
    **harvesting: object,
) -> Source:
    """Return a source of activations. With no `model`, hooks choose among the data's columns."""
    hooks = hook.split(",") if isinstance(hook, str) else _as_list(hook)
    points = _hook_points(_as_list(model), hooks, target)
    if source.data2 is not None or source.views:
        raise UsageError(
            f"{flag('model')} and {flag('hook')} give the views. Omit {flag('data2')} and "
            f"{flag('views')}."
        )
    shards = dict[str | None, Data | SelectedArray]()
    if not model:
        if unused := [n for n, value in harvesting.items() if value and n != "verbose"]:
            raise UsageError(f"{flag(unused[0])} is for harvesting. Give {flag('model')} too.")
        shards[None] = source.data
    reading = {name: getattr(source, name) for name in ("columns", "encoding", "header")}
    are_several = len({point.model for point in points.values()}) > 1
    for name, (model_name, _) in points.items():
        if model_name is not None and model_name not in shards:
            wanted = [h for m, h in points.values() if m == model_name and h]
            out = Path(folder, name) if folder and are_several else folder
            given = {"hook": wanted, "check_stop": check_stop, **reading, **harvesting}
            shards[model_name] = harvest(model_name, source.data, out, **given)  # type: ignore[arg-type]
    views = {n: SelectedArray(shards[m], h) if h else shards[m] for n, (m, h) in points.items()}  # type: ignore[arg-type]
    source = dataclasses.replace(source, columns=(), encoding=None, header=None)
    if len(views) > 1 and target is None:
        # `data` goes back to its default, as `views` requires.
        return dataclasses.replace(source, data="digits", views=views)
    return dataclasses.replace(source, **dict(zip(("data", "data2"), views.values(), strict=False)))  # type: ignore[arg-type]
