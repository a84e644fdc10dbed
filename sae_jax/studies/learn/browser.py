"""Write units.html, which shows each unit with the rows that it fires on and needs no server."""

import base64
import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import jinja2
import numpy as np
from PIL import Image
from scipy import sparse

from sae_jax.data import Dataset, ImageSchema, Split, harvested
from sae_jax.errors import UsageError, printable
from sae_jax.harvesting import process, remote
from sae_jax.kernels.batches import ProgressCallback, in_batches
from sae_jax.kernels.compiler import exact_dot
from sae_jax.ops.random import host_generator
from sae_jax.studies.learn.coder import Coder
from sae_jax.studies.learn.scores import normalise

_STRONGEST, _WEAKER, _BINS, _NEAREST, _PROMOTED = 12, 8, 32, 8, 8
_TOKENS_BEFORE, _TOKENS_AFTER, _MAX_CAPTION = 14, 10, 400
_MAX_NONZEROS, _ROWS_AT_ONCE, _CANDIDATES = 10**8, 2**14, 20 * _STRONGEST
_MANY_PICTURES, _LARGE_THUMBNAIL, _SMALL_THUMBNAIL = 4000, 144, 72
type Page = dict[str, object]
"""What the page's script reads. A value is an array, or anything that JSON can hold."""


def _encode_data(
    coder: Coder, data: Dataset, report: ProgressCallback
) -> tuple[sparse.csc_array, np.ndarray, bool]:
    """Encode all the data or, if its codes would be too many, a sample of its groups.

    Returns the codes, the rising numbers of their rows in the input, and whether that is all rows.
    """
    tiles, splits = coder.tiling.tiles, (data.train, data.validation, data.test)

    def encode(split: Split) -> sparse.csr_array:
        return coder.sparse_codes(coder.tiling.input_rows(split))

    step, total = max(1, _ROWS_AT_ONCE // tiles), sum(map(len, splits))
    pilot = data.train[: -(-1024 // tiles)]
    share = _MAX_NONZEROS * len(pilot) / (total * max(1, encode(pilot).nnz))
    draws = host_generator(0, "browser").random(data.train.samples.groups.max() + 1)
    is_taken, parts, places = draws <= max(share, draws[data.train.groups].min()), [], []
    for split in splits:
        chosen = np.flatnonzero(is_taken[split.groups])
        chosen = chosen[np.argsort(split.places[chosen])]
        for start in range(0, len(chosen), step):
            parts.append(encode(part := split[chosen[start : start + step]]))
            places.append(part.places)
            report(sum(map(len, places)) / (total * min(share, 1)))
    rows = (np.concatenate(places)[:, None] * tiles + np.arange(tiles)).ravel()
    codes, order = sparse.vstack(parts), np.argsort(rows)
    del parts
    return codes[order].tocsc(), rows[order], bool(is_taken.all())


def _choose_examples(sizes: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose a unit's strongest firings, one for each record, and weaker ones at even steps.

    The weaker ones matter because most firings are weak, and those may mean something else.
    """
    order = np.argsort(-sizes)
    top = np.sort(np.unique(records[order[:_CANDIDATES]], return_index=True)[1])[:_STRONGEST]
    levels = sizes[order[top[-1]]] * np.linspace(1, 0, _WEAKER + 2)[1:-1]
    rest = np.unique(np.searchsorted(-sizes[order], -levels).clip(max=len(order) - 1))
    is_weaker = rest > top[-1]
    return order.take(top), order.take(rest.compress(is_weaker))


def _summarise_units(
    codes: sparse.csc_array, rows: np.ndarray, records: np.ndarray, *, with_context: bool
) -> tuple[np.ndarray, Page]:
    """Returns the rows that show each unit, padded with -1, and the page's arrays of codes."""
    hidden = codes.shape[1]
    examples = np.full((hidden, _STRONGEST + _WEAKER), -1)
    values, histograms = np.zeros(examples.shape, "f4"), np.zeros((hidden, _BINS), "i4")
    window = np.arange(-_TOKENS_BEFORE, _TOKENS_AFTER + 1) if with_context else np.arange(0)
    shades = np.zeros((*examples.shape, len(window)), "i1")
    for unit in np.flatnonzero(counts := np.diff(codes.indptr)):
        span = slice(*codes.indptr[unit : unit + 2])
        code, fired = codes.data[span], rows[codes.indices[span]]
        top, rest = _choose_examples(sizes := np.abs(code), records[codes.indices[span]])
        chosen, slots = np.r_[top, rest], np.r_[: len(top), _STRONGEST : _STRONGEST + len(rest)]
        examples[unit, slots], values[unit, slots] = fired[chosen], code[chosen]
        bins = (sizes * (_BINS / (peak := sizes[top[0]]))).astype(int).clip(max=_BINS - 1)
        histograms[unit] = np.bincount(bins, minlength=_BINS)
        at = np.searchsorted(fired, near := fired[chosen, None] + window).clip(max=len(fired) - 1)
        shades[unit, slots] = np.rint((fired[at] == near) * code[at] * (127 / peak))
    page: Page = {"values": values, "histograms": histograms, "shades": shades}
    return examples, page | {"densities": np.float32(counts / len(rows))}


def _nearest_units(directions: jax.Array, batch: jax.Array) -> jax.Array:
    count = min(_NEAREST + 1, len(directions))  # A unit is nearest to itself.
    cosines, units = jax.lax.top_k(exact_dot(batch, directions.T), count)
    return jnp.stack([units.astype(cosines.dtype), cosines], axis=1)


def _thumbnail(image: Image.Image, count: int) -> str:
    side = _SMALL_THUMBNAIL if count > _MANY_PICTURES else _LARGE_THUMBNAIL
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= 32 else "jpeg"  # A tiny JPEG looks smeared when enlarged.
    image.save(file := io.BytesIO(), kind, quality=75)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _images(data: Dataset, schema: ImageSchema, places: np.ndarray) -> Iterator[Image.Image]:
    pixels = dict[int, np.ndarray]()
    for split in (data.train, data.validation, data.test):
        chosen = split[np.flatnonzero(np.isin(split.places, places))]
        pixels.update(zip(chosen.places, chosen.x, strict=True))
    for place in places:
        levels = (pixels[place] - np.float32(schema.low)) / ((schema.high - schema.low) or 1)
        levels = levels if levels.shape[2] == 3 else levels.mean(axis=2)
        yield Image.fromarray(np.rint(255 * levels.clip(0, 1)).astype(np.uint8))


def _texts(data: Dataset, records: np.ndarray, places: np.ndarray) -> list[list[str]]:
    """Each record's tokens, or else its text or name with its label. `places` has a row of each."""
    source, samples = data.harvested, data.train.samples
    if source and not source.origin["of_images"] and not source.origin["pool"]:
        return harvested.token_texts(source.inputs(records))
    numbers = samples.numbers_of(places)
    if source and not source.origin["of_images"]:
        texts = source.inputs(records)[harvested.TEXT].to_pylist()
    else:
        names = samples.ids if samples.captions is None else samples.captions
        texts = [*map(str, np.asarray(names[numbers]))]
    if source and not source.origin["pool"]:  # A patch is named IMAGE[NUMBER].
        texts = [text.rpartition("[")[0] for text in texts]
    labels = [f" [{data.classes[n]}]" if n >= 0 else "" for n in samples.labels[numbers]]
    return [[text[:_MAX_CAPTION] + label] for text, label in zip(texts, labels, strict=True)]


def _pictures(coder: Coder, data: Dataset, records: np.ndarray) -> Page:
    """If the records are images, their thumbnails and the shapes of their grids of patches."""
    if (source := data.harvested) and source.origin["of_images"]:
        cells = source.inputs(records)[harvested.PICTURE]
        images = [Image.open(io.BytesIO(cell.values.to_numpy())) for cell in cells]
        patches = np.diff(source.starts)[records]
        down = np.rint(np.sqrt(patches * [i.height / i.width for i in images])).clip(1, patches)
        grids = np.c_[down, np.ceil(patches / down)]
        pictures = [_thumbnail(image, len(records)) for image in images]
    elif isinstance(schema := data.schemas[0], ImageSchema):
        grid = np.divide(coder.tiling.example[:2], coder.tiling.tile[:2])
        grids = np.tile(grid, (len(records), 1))
        pictures = [_thumbnail(image, len(records)) for image in _images(data, schema, records)]
    else:
        return {}
    return {"grids": np.float32(grids), "pictures": pictures}


def _describe_records(
    coder: Coder, data: Dataset, examples: np.ndarray, starts: np.ndarray | None
) -> Page:
    """The text and picture of each record that is shown, and each example's place in its record."""
    rows = examples[is_shown := examples >= 0]
    owners = harvested.records_of(rows, starts)
    records, first, which = np.unique(owners, return_index=True, return_inverse=True)
    numbers, positions = np.full(examples.shape, -1, "i4"), np.zeros(examples.shape, "i4")
    numbers[is_shown], positions[is_shown] = which, 0 if starts is None else rows - starts[owners]
    texts, vocabulary = _texts(data, records, rows[first] // coder.tiling.tiles), dict[str, int]()
    tokens = [vocabulary.setdefault(piece, len(vocabulary)) for text in texts for piece in text]
    page: Page = {"records": numbers, "positions": positions} | _pictures(coder, data, records)
    page |= {"pieces": [*vocabulary], "tokens": np.array(tokens, "i4")}
    return page | {"starts": np.cumsum([0, *map(len, texts)], dtype="i4")}


def _logit_lens(origin: harvested.Origin, directions: np.ndarray) -> Page:
    if origin["model_class_name"] != "AutoModelForCausalLM":
        return {}
    try:
        return process.call(remote.logit_lens, origin, directions, _PROMOTED)
    except UsageError as error:
        return {"note": f"The tokens that units promote are left out. {error}"}


def _pack(value: object) -> tuple[str, str]:
    """A value's type, and its bytes as gzip in base64, so that no user's text can be markup."""
    if isinstance(value, np.ndarray):
        kind, raw = value.dtype.name, value.tobytes()
    else:
        kind, raw = "json", json.dumps(value).encode()
    return kind, base64.b64encode(gzip.compress(raw, 3)).decode()


def render(coder: Coder, data: Dataset, title: str, report: ProgressCallback) -> bytes:
    codes, rows, is_whole = _encode_data(coder, data, report)
    source, tiles = data.harvested, coder.tiling.tiles
    # A record is a sequence or an image. `starts` has each one's first row, if it has several.
    last_row = int(rows[-1])
    starts = np.arange(0, last_row + tiles + 1, tiles) if tiles > 1 else None
    starts = source.starts if source else starts
    are_tokens = bool(source and not (source.origin["of_images"] or source.origin["pool"]))
    records = harvested.records_of(rows, starts)
    examples, page = _summarise_units(codes, rows, records, with_context=are_tokens)
    page |= _describe_records(coder, data, examples, starts)
    directions = normalise(np.float32(coder.dictionary))
    page["nearest"] = np.float32(in_batches(_nearest_units, jnp.asarray(directions), directions))
    # The directions of a transcoder lie in the space of its target.
    output, *others = data.origins[data.has_target :]
    if are_tokens and output and not others and data.has_target == bool(coder.tiling.target):
        page |= _logit_lens(output, directions)
    if sharing := coder.weights.sharing:
        page |= {"views": [*data.train.views], "owners": np.int32(sharing.only_in)}
        page |= {"norms": np.float32(sharing.norms), "ratios": np.float32(sharing.ratios)}
    page["layout"] = {"strongest": _STRONGEST, "before": _TOKENS_BEFORE if are_tokens else 0}

    extent = "all" if is_whole else "a sample of"
    hooks = " and ".join(f"{o['hook']} of {o['model_name']}" for o in data.origins if o)
    template = Path(__file__).with_name("units.html").read_text(encoding="utf-8")
    html = jinja2.Template(template, autoescape=True).render(
        title=printable(hooks or data.description["source"]),
        about=printable(f"{title} Examples are from {extent} {len(rows):,} rows."),
        packed={name: _pack(value) for name, value in page.items()},
    )
    return html.encode()
