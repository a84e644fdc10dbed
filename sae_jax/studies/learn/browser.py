"""units.html: each unit with the rows that it fires on, in one file that needs no server."""

import base64
import gzip
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jinja2
import numpy as np
from PIL import Image
from scipy import sparse

from sae_jax.data import Dataset, ImageSchema, Split, harvested
from sae_jax.errors import UsageError, printable
from sae_jax.ops.batches import Report, in_batches
from sae_jax.ops.compiler import exact_dot
from sae_jax.ops.random import host_generator
from sae_jax.settings import not_none
from sae_jax.studies.learn.coder import Coder

STRONGEST, WEAKER, BINS, NEAREST, PROMOTED = 12, 8, 32, 8, 8
BEFORE, AFTER = 14, 10
"""Tokens of context."""
MOST_CODES = 10**8
"""That are not zero. Data with more is sampled, a group of rows at a time."""
_ROWS_AT_ONCE, _CANDIDATES = 2**14, 20 * STRONGEST
_LONGEST_CAPTION = 400
_MANY_PICTURES, _PICTURE_SIDES = 4000, (144, 72)
Page = dict[str, object]
"""What the page's script reads: arrays, and anything that JSON holds."""


class _Codes(NamedTuple):
    matrix: sparse.csc_array
    rows: np.ndarray
    """Of the matrix, in rising order: each example's place in the input, times its tiles."""
    is_whole: bool


def _all_codes(coder: Coder, data: Dataset, report: Report) -> _Codes:
    tiles, splits = coder.tiling.tiles, (data.train, data.validation, data.test)

    def coded(split: Split) -> sparse.csr_array:
        return coder.sparse_codes(coder.tiling.input_rows(split))

    step, total = max(1, _ROWS_AT_ONCE // tiles), sum(map(len, splits))
    some = data.train[: -(-1024 // tiles)]
    share = MOST_CODES * len(some) / (total * max(1, coded(some).nnz))
    turns = host_generator(0, "browser").random(data.train.samples.groups.max() + 1)
    is_taken, parts, places = turns <= max(share, turns[data.train.groups].min()), [], []
    for split in splits:
        chosen = np.flatnonzero(is_taken[split.groups])
        chosen = chosen[np.argsort(split.places[chosen])]
        for start in range(0, len(chosen), step):
            parts.append(coded(part := split[chosen[start : start + step]]))
            places.append(part.places)
            report(sum(map(len, places)) / (total * min(share, 1)))
    rows = (np.concatenate(places)[:, None] * tiles + np.arange(tiles)).ravel()
    matrix, order = sparse.vstack(parts), np.argsort(rows)
    del parts
    return _Codes(matrix[order].tocsc(), rows[order], bool(is_taken.all()))


def _shown(sizes: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of one unit's codes: the strongest, each from another record, and then weaker ones at even
    steps of size. Most of a unit's firings are weak, and may mean something else."""
    order = np.argsort(-sizes)
    leaders = order[:_CANDIDATES]
    top = np.sort(np.unique(records[leaders], return_index=True)[1])[:STRONGEST]
    levels = sizes[leaders[top[-1]]] * np.linspace(1, 0, WEAKER + 2)[1:-1]
    rest = np.unique(np.searchsorted(-sizes[order], -levels).clip(max=len(order) - 1))
    return leaders[top], order[rest[rest > top[-1]]]


def _units(codes: _Codes, starts: np.ndarray | None, *, with_context: bool) -> Page:
    """`starts` has each record's first row, where a record has several."""
    matrix, hidden = codes.matrix, codes.matrix.shape[1]
    records = harvested.records_of(codes.rows, starts)
    examples = np.full((hidden, STRONGEST + WEAKER), -1)
    values, histograms = np.zeros(examples.shape, "f4"), np.zeros((hidden, BINS), "i4")
    window = np.arange(-BEFORE, AFTER + 1) if with_context else np.arange(0)
    shades = np.zeros((*examples.shape, len(window)), "i1")
    for unit in np.flatnonzero(counts := np.diff(matrix.indptr)):
        own = slice(*matrix.indptr[unit : unit + 2])
        found, fired = matrix.data[own], codes.rows[matrix.indices[own]]
        top, rest = _shown(sizes := np.abs(found), records[matrix.indices[own]])
        chosen, slots = np.r_[top, rest], np.r_[: len(top), STRONGEST : STRONGEST + len(rest)]
        examples[unit, slots], values[unit, slots] = fired[chosen], found[chosen]
        bins = (sizes * (BINS / (peak := sizes[top[0]]))).astype(int).clip(max=BINS - 1)
        histograms[unit] = np.bincount(bins, minlength=BINS)
        at = np.searchsorted(fired, near := fired[chosen, None] + window).clip(max=len(fired) - 1)
        shades[unit, slots] = np.rint((fired[at] == near) * found[at] * (127 / peak))
    return {
        "examples": examples,
        "values": values,
        "histograms": histograms,
        "shades": shades,
        "densities": np.float32(counts / len(codes.rows)),
    }


def _cosines(directions: jax.Array, some: jax.Array) -> jax.Array:
    cosines, units = jax.lax.top_k(exact_dot(some, directions.T), min(NEAREST + 1, len(directions)))
    return jnp.stack([units.astype(cosines.dtype), cosines], axis=1)


def _thumbnail(image: Image.Image, count: int) -> str:
    image.thumbnail((side := _PICTURE_SIDES[count > _MANY_PICTURES], side))
    is_tiny = max(image.size) <= 32  # JPEG would smear what is shown enlarged.
    image.save(file := io.BytesIO(), kind := "PNG" if is_tiny else "JPEG", quality=75)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def _own_images(data: Dataset, schema: ImageSchema, places: np.ndarray) -> Iterator[Image.Image]:
    found = dict[int, np.ndarray]()
    for split in (data.train, data.validation, data.test):
        chosen = split[np.flatnonzero(np.isin(split.places, places))]
        found.update(zip(chosen.places, chosen.x, strict=True))
    for place in places:
        levels = (found[place] - np.float32(schema.low)) / ((schema.high - schema.low) or 1)
        levels = levels if levels.shape[2] == 3 else levels.mean(axis=2)
        yield Image.fromarray(np.rint(255 * levels.clip(0, 1)).astype(np.uint8))


def _captions(data: Dataset, places: np.ndarray, texts: list[str] | None = None) -> list[list[str]]:
    """For one row of each record: its text or its name, and its label."""
    samples = data.train.samples
    numbers = samples.numbers_of(places)
    names = samples.ids if samples.captions is None else samples.captions
    texts = texts or [*map(str, np.asarray(names[numbers]))]
    if data.harvested and data.harvested.origin["of_images"] and not data.harvested.origin["pool"]:
        texts = [text.rpartition("[")[0] for text in texts]
    labels = [f" [{data.classes[n]}]" if n >= 0 else "" for n in samples.labels[numbers]]
    return [[text[:_LONGEST_CAPTION] + label] for text, label in zip(texts, labels, strict=True)]


def _records(coder: Coder, data: Dataset, rows: np.ndarray, starts: np.ndarray | None) -> Page:
    """The text or the picture of each record that is shown, and every example's place in one."""
    shown, source, tiling = rows[is_shown := rows >= 0], data.harvested, coder.tiling
    owners = harvested.records_of(shown, starts)
    records, first, which = np.unique(owners, return_index=True, return_inverse=True)
    numbers, positions = np.full(rows.shape, -1, "i4"), np.zeros(rows.shape, "i4")
    numbers[is_shown], positions[is_shown] = which, 0 if starts is None else shown - starts[owners]
    places, inputs = shown[first] // tiling.tiles, source.inputs(records) if source else None
    page: Page = {"records": numbers, "positions": positions}
    if source and not source.origin["of_images"]:
        is_pooled, whole = source.origin["pool"], not_none(inputs)[harvested.TEXT]
        texts = (
            _captions(data, places, whole.to_pylist()) if is_pooled else harvested.pieces(inputs)
        )
    else:
        texts = _captions(data, places)
    if source and source.origin["of_images"]:
        cells = not_none(inputs)[harvested.PICTURE]
        images = [Image.open(io.BytesIO(cell.values.to_numpy())) for cell in cells]
        patches = np.diff(source.starts)[records]
        down = np.rint(np.sqrt(patches * [i.height / i.width for i in images])).clip(1, patches)
        page["grids"] = np.float32(np.c_[down, np.ceil(patches / down)])
        page["pictures"] = [_thumbnail(image, len(records)) for image in images]
    elif isinstance(schema := data.schemas[0], ImageSchema):
        grid = np.divide(tiling.example[:2], tiling.tile[:2], dtype="f4")
        page["grids"] = np.tile(grid, (len(records), 1))
        page["pictures"] = [_thumbnail(i, len(records)) for i in _own_images(data, schema, records)]
    numbered = dict[str, int]()
    tokens = [numbered.setdefault(piece, len(numbered)) for text in texts for piece in text]
    firsts = np.cumsum([0, *map(len, texts)], dtype="i4")
    return page | {"pieces": [*numbered], "tokens": np.array(tokens, "i4"), "starts": firsts}


def _promoted(origin: harvested.Origin, directions: np.ndarray) -> Page:
    from sae_jax.harvesting import process, remote

    if origin["model_class_name"] != "AutoModelForCausalLM":
        return {}
    try:
        found = process.call(remote.promoted, origin, directions, PROMOTED)
    except UsageError as error:
        return {"note": f"The tokens that units promote are left out. {error}"}
    if found is None:
        return {}
    return {"words": found.words, "promoted": found.tokens.astype("i4"), "effects": found.effects}


def _packed(page: Mapping[str, object]) -> dict[str, tuple[str, str]]:
    """Each entry's type, and its bytes as gzip in base64, in which no user's text can be markup."""

    def pack(value: object) -> tuple[str, str]:
        if isinstance(value, np.ndarray):
            kind, raw = value.dtype.name, value.tobytes()
        else:
            kind, raw = "json", json.dumps(value).encode()
        return kind, base64.b64encode(gzip.compress(raw, 3)).decode()

    return {name: pack(value) for name, value in page.items()}


def page_of(coder: Coder, data: Dataset, title: str, report: Report = lambda _: None) -> bytes:
    codes, source, tiles = _all_codes(coder, data, report), data.harvested, coder.tiling.tiles
    starts = np.arange(0, codes.rows[-1] + tiles + 1, tiles) if tiles > 1 else None
    starts = source.starts if source else starts
    are_tokens = bool(source and not (source.origin["of_images"] or source.origin["pool"]))
    page = _units(codes, starts, with_context=are_tokens)
    page |= _records(coder, data, np.asarray(page.pop("examples")), starts)
    directions = np.float32(coder.dictionary)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-30
    page["nearest"] = np.float32(in_batches(_cosines, directions, directions))
    origins = data.origins[data.has_target :]
    # The directions of a transcoder lie where its target does.
    if (
        are_tokens
        and len(origins) == 1
        and origins[0]
        and data.has_target == bool(coder.tiling.target)
    ):
        page |= _promoted(origins[0], directions)
    if sharing := coder.weights.sharing:
        page |= {"views": [*data.train.views], "owners": np.int32(sharing.only_in)}
        page |= {"norms": np.float32(sharing.norms), "ratios": np.float32(sharing.ratios)}
    page["layout"] = {"strongest": STRONGEST, "before": BEFORE * are_tokens}
    extent = "all" if codes.is_whole else "a sample of"
    where = " and ".join(f"{own['hook']} of {own['model_name']}" for own in data.origins if own)
    template = Path(__file__).with_name("units.html").read_text(encoding="utf-8")
    return (
        jinja2.Template(template, autoescape=True)
        .render(
            title=printable(where or data.description["source"]),
            about=printable(f"{title} Examples are from {extent} {len(codes.rows):,} rows."),
            packed=_packed(page),
        )
        .encode()
    )
