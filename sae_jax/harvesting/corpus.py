"""The texts or images that a model is to read, with what else is known of each."""

import dataclasses
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_jax.buckets.copies import local_input
from sae_jax.data import Source, lazy, readers
from sae_jax.data.limits import reporting_damage
from sae_jax.data.readers import folders, pixels
from sae_jax.data.readers.contents import TRAIN, ReadRequest
from sae_jax.data.spelling import listed
from sae_jax.data.tables import frames
from sae_jax.data.tables.table import Table
from sae_jax.errors import UsageError, flag

_PROSE = (".txt", ".text", ".md", ".rst", ".tex", ".tokens", ".raw", ".py", "")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".arrow", ".feather")
_TABLES += (".xlsx", ".xlsm", ".xls", ".ods")  # type: ignore[assignment]
_PIECE_CHARACTERS = 2**18


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Its documents are files, a table's cells, or the images of an array."""

    documents: Sequence[Path] | pa.ChunkedArray | np.ndarray
    about: pa.Table
    """A row for each document."""
    splits: np.ndarray
    of_images: bool
    encoding: str | None = None

    def text(self, number: int) -> Iterator[str]:
        """In pieces that end with a line, since a file may not fit in memory."""
        if not isinstance(document := self.documents[number], Path):
            yield document.as_py() or ""
            return
        encoding = self.encoding or "utf-8-sig"
        try:
            with reporting_damage(document), pa.input_stream(document) as stream:
                file = io.TextIOWrapper(stream, encoding)
                while piece := file.read(_PIECE_CHARACTERS):
                    if "\0" in piece:
                        raise UnicodeError("it has a zero byte")
                    yield piece + file.readline(_PIECE_CHARACTERS)
        except (UnicodeError, LookupError) as error:
            raise UsageError(
                f"{document} is not text in {self.encoding or 'UTF-8'} ({error}). Name its "
                f"encoding, such as {flag('encoding')}=cp1252 or {flag('encoding')}=utf-16."
            ) from None

    def image(self, number: int) -> np.ndarray:
        """(height, width, 3) bytes."""
        image = self.documents[number]
        image = pixels.decode(image) if isinstance(image, Path) else image
        if image.dtype != np.uint8 or image.shape[2] not in (1, 3):
            raise UsageError(
                f"A model takes gray or colour images of 8 bits, but {self.about['id'][number]} "
                f"has {image.shape[2]} channels of {image.dtype}. Convert it."
            )
        return np.broadcast_to(image, (*image.shape[:2], 3))

    def digest(self) -> str:
        """It changes with the content, and not with the place."""
        found = hashlib.sha256(self.splits.tobytes())
        cells = [] if isinstance(self.documents, Sequence | np.ndarray) else [self.documents]
        for column in (*self.about.columns, *cells):
            for chunk in column.chunks:
                found.update(repr(chunk.to_pylist()).encode())
        if isinstance(self.documents, np.ndarray):
            found.update(np.ascontiguousarray(self.documents).data)
        for path in self.documents if isinstance(self.documents, Sequence) else ():
            with reporting_damage(path), path.open("rb") as file:
                found.update(hashlib.file_digest(file, "sha256").digest())
        return found.hexdigest()


def _text_column(table: Table, wanted: Sequence[str]) -> int:
    """The one that is named, or called `text`, or far longer than every other."""
    if len(wanted) > 1 or (wanted and table.find(wanted[0]) is None):
        raise UsageError(f"{flag('columns')} must name one of {listed(table.names)}.")
    if (j := table.find(next(iter(wanted), "text"))) is not None:
        return j
    words = filter(table.is_words, range(len(table.columns)))
    lengths = sorted((-np.mean([*map(len, table.sample(j))]), j) for j in words)
    if not lengths or (len(lengths) > 1 and lengths[0][0] > 2 * lengths[1][0]):
        raise UsageError(
            f"{table.name} has the columns {listed(table.names)}. Name the one that has the texts "
            f"with {flag('columns')}."
        )
    return lengths[0][1]


def _of_tables(parts: Sequence[object], splits: Sequence[int], source: Source) -> Corpus:
    tables = [frames.to_table([part], source.name) for part in parts]
    table = frames.to_table(tables, source.name)
    j = _text_column(table, source.columns)
    others = [k for k in range(len(table.columns)) if k != j and k not in table.lists]
    about = {table.names[k]: table.columns[k] for k in others}
    if table.find("id") in (None, j):
        about = {"id": np.arange(1, len(table) + 1)} | about
    texts, each = table.columns[j].cast(pa.string()), np.repeat(splits, [*map(len, tables)])
    return Corpus(texts, pa.table(about), each, of_images=False)


def _of_files(root: Path, found: list[folders.Parts], source: Source, *, images: bool) -> Corpus:
    places = dict.fromkeys(found, (TRAIN, "")) | folders.places_of(found)
    splits, labels = zip(*places.values(), strict=True)
    if not images and not any(splits):
        splits = tuple(folders.shard_splits(root, found))
    about = {"id": ["/".join(parts) for parts in found]} | (
        {"label": labels} if any(labels) else {}
    )
    paths = [root.joinpath(*parts) for parts in found]
    return Corpus(paths, pa.table(about), np.array(splits), images, source.encoding)


def _of_arrays(source: Source) -> Corpus:
    contents = readers.read(source.data, ReadRequest(source, "labelled"))
    if contents.x.ndim != 4:
        raise UsageError(f"{source.name} holds rows of numbers, and a model needs texts or images.")
    about = {"id": np.asarray(contents.row_ids)}
    if isinstance(labels := contents.y, np.ndarray) and labels.ndim == 1:
        about["label"] = np.array(contents.class_names)[labels] if contents.class_names else labels
    return Corpus(lazy.widened(contents.x), pa.table(about), contents.given_splits, of_images=True)


def _with_suffix(found: Iterable[folders.Parts], suffixes: Sequence[str]) -> list[folders.Parts]:
    return [parts for parts in found if readers.suffix_of(parts[-1]) in suffixes]


def _read(source: Source) -> Corpus:
    if isinstance(data := source.data, list) and all(isinstance(text, str) for text in data):
        data = pa.table({"text": pa.array(data, pa.string())})
    if hasattr(data, "columns"):
        return _of_tables([data], [TRAIN], source)
    if not (isinstance(data, str | os.PathLike) and (path := local_input(data)).exists()):
        return _of_arrays(source)
    root, found = (
        (path, folders.find_files(path)) if path.is_dir() else (path.parent, [(path.name,)])
    )
    images, tables, prose = (_with_suffix(found, own) for own in (folders.IMAGES, _TABLES, _PROSE))
    # A few notes may lie beside the data, which is then the most of the bytes.
    others = sorted({*found} - {*images, *tables, *prose})
    most = max(
        (images, tables, prose, others),
        key=lambda files: sum(root.joinpath(*parts).stat().st_size + 1 for parts in files),
    )
    if most is others or not most:
        return _of_arrays(source)
    if most is not tables:
        return _of_files(root, most, source, images=most is images)
    # A column that no flag names may be cut short.
    request = ReadRequest(dataclasses.replace(source, include=("text",)), "inputs")
    opened = [readers.open_file(root.joinpath(*parts), request)["x"] for parts in tables]
    return _of_tables(opened, folders.shard_splits(root, tables), source)


def read(source: Source, *, by_line: bool) -> Corpus:
    """With `by_line`, each line of a single text file is a document."""
    with reporting_damage(source.name):
        corpus = _read(source)
    is_file = isinstance(corpus.documents, Sequence) and len(corpus.documents) == 1
    if by_line and is_file and not corpus.of_images:
        lines = pc.split_pattern(pa.array(corpus.text(0), pa.large_string()), "\n")
        texts = pc.list_flatten(lines).cast(pa.string())
        corpus = _of_tables(
            [pa.table({"text": texts.filter(pc.not_equal(texts, ""))})], [0], source
        )
    is_held_out = TRAIN not in corpus.splits
    return dataclasses.replace(corpus, splits=corpus.splits * (not is_held_out))
