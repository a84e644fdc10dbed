"""`sae_jax.harvest`: a model's activations on a corpus, as a folder of shards."""

import contextlib
import dataclasses
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

import filelock
from tqdm import tqdm

from sae_jax.data import Data, Source
from sae_jax.errors import UsageError, flag, printable
from sae_jax.harvesting import corpus, process
from sae_jax.harvesting.request import HarvestPlan, HarvestRequest
from sae_jax.storage import files

_RECORD, _LOCK = "harvest.json", ".lock"
_LOG_SECONDS = 30


def _write(
    request: HarvestRequest, documents: corpus.Corpus, folder: Path
) -> Iterator[HarvestPlan | int]:
    from sae_jax.harvesting import shards

    return shards.write(request, documents, folder)


def _earlier(folder: Path, asked: dict[str, object]) -> dict[str, object]:
    """The record of this same harvest in the folder, if it has begun."""
    if not (folder / _RECORD).is_file():
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise UsageError(f"{folder} holds other files and no harvest. Name a new folder.")
        return {}
    record = files.read_json(folder / _RECORD)
    if changed := [name for name in asked if record.get(name) != asked[name]]:
        what = "other data" if changed == ["digest"] else f"another {flag(changed[0])}"
        raise UsageError(f"{folder} holds a harvest with {what}. Name a new folder.")
    return record


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Of the jobs of an array, one harvests and the others wait."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(folder / _LOCK):
            yield
    finally:
        if not (folder / _RECORD).exists():  # A refusal leaves nothing behind.
            (folder / _LOCK).unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.rmdir() if is_new else None


def _follow(plan: HarvestPlan, work: Iterator[int], folder: Path, *, verbose: bool) -> None:
    """Tells the size, and then the progress: as a bar on a terminal, and as lines in a log."""
    hooks, size = " and ".join(plan.hooks), tqdm.format_sizeof(plan.size, "B")
    line = f"Taking {plan.rows:,} rows at {hooks}, on {plan.device}: about {size} in {folder}."
    if verbose:
        print(printable(line), file=sys.stderr)
    has_bar, done, started = verbose and sys.stderr.isatty(), 0, time.monotonic()
    look, logged = {"unit": " tokens", "unit_scale": True, "leave": False}, started
    with tqdm(total=plan.tokens, disable=not has_bar, **look) as bar:
        for tokens in work:
            bar.update(tokens)
            done, now = done + tokens, time.monotonic()
            if verbose and not has_bar and now - logged > _LOG_SECONDS:
                meter = tqdm.format_meter(done, plan.tokens, now - started, ncols=0, **look)
                print(meter, file=sys.stderr)
                logged = now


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
    heed: Callable[[], None] = lambda: None,
    **reading: object,
) -> Path:
    """Write a model's activations as shards for `learn`, or finish the harvest that is in `out`.

    Args:
        model: A Hugging Face name, or a model's folder.
        data: Text files, a table with a column of texts, a list of texts, or images.
        out: The folder for the shards. By default, one in `runs/` is named for the arguments.
        hook: Modules of the base model, whose outputs are taken; `MODULE:input` takes an input.
            The default is the middle layer or, with `pool`, the last.
        tokens: The most tokens to take.
        context: The length of a sequence, with its special tokens.
        pool: `mean` or `first`, for one row from each text or image.
        dtype: `float16` or `float32`. The default is float16, but float32 for pooled rows.
        verbose: Whether to show the size of the shards, and progress.
        heed: Called several times a second. It may raise to stop the harvest.
        reading: How to read the data, such as `columns=["review"]` or `encoding="cp1252"`.

    Returns:
        The folder.
    """
    source, hooks = Source(data, **reading), hook.split(",") if isinstance(hook, str) else hook  # type: ignore[arg-type]
    # A folder's path must still lead to it from wherever the shards are used.
    name = str(Path(model).resolve()) if model and Path(model).is_dir() else os.fspath(model or "")
    request = HarvestRequest(name, source.name, tuple(hooks), tokens, context, pool, dtype)
    documents = corpus.read(source, by_line=bool(pool))
    asked = dataclasses.asdict(request) | {"hook": [*hooks], "digest": documents.digest()}
    del asked["data"]
    mark = hashlib.sha256(files.to_json(asked).encode()).hexdigest()[:8]
    if (folder := files.local_path(out or f"runs/harvest-{mark}")).is_file():
        raise UsageError(f"{folder} is a file. Name a folder for the shards.")
    with _claimed(folder):
        record = _earlier(folder, asked)
        if record.get("shards") == len([*folder.glob("*.arrow")]):
            return folder
        files.remove_leftovers(folder)
        work = process.stream(_write, request, documents, folder.resolve(), heed=heed)
        with contextlib.closing(work):
            plan = cast(HarvestPlan, next(work))
            if record.get("revision", plan.revision) != plan.revision:
                raise UsageError(f"{name} has changed since {folder} was begun. Name a new folder.")
            record = asked | {"revision": plan.revision}
            files.write_text(folder / _RECORD, files.to_json(record))
            _follow(plan, cast(Iterator[int], work), folder, verbose=verbose)
        record["shards"] = len([*folder.glob("*.arrow")])
        files.write_text(folder / _RECORD, files.to_json(record))
    return folder
