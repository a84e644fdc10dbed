"""Find the texts or images that a model is to read, with their ids, labels and splits."""

import dataclasses
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sae_jax.buckets.copies import local_input
from sae_jax.data import Source, lazy, readers
from sae_jax.data.limits import reporting_damage
from sae_jax.data.readers import folders, pixels
from sae_jax.data.readers.raw_view import TRAIN, ReadRequest
from sae_jax.data.spelling import listed
from sae_jax.data.tables import frames
from sae_jax.data.tables.table import Table
from sae_jax.errors import UsageError, flag

_PROSE = (".txt", ".text", ".md", ".rst", ".tex", ".tokens", ".raw", ".py", "")
_TABLES = [".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".arrow", ".feather"]
_TABLES += [".xlsx", ".xlsm", ".xls", ".ods"]
_PIECE_CHARACTERS = 2**18


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Its documents are files, a table's cells, or the images of an array."""

    documents: Sequence[Path] | pa.ChunkedArray | np.ndarray
    metadata: pa.Table
    """The id and any other columns of each document."""
    splits: np.ndarray
    of_images: bool
    encoding: str | None = None

    def text(self, number: int) -> Iterator[str]:
        """Yield a document in pieces of whole lines, since a file may not fit in memory."""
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
        """Decode a document to bytes of shape (height, width, 3)."""
        image = self.documents[number]
        image = pixels.decode(image) if isinstance(image, Path) else image
        if image.dtype != np.uint8 or image.shape[2] not in (1, 3):
            raise UsageError(
                f"A model takes gray or colour images of 8 bits, but {self.metadata['id'][number]} "
                f"has {image.shape[2]} channels of {image.dtype}. Convert it."
            )
        return np.broadcast_to(image, (*image.shape[:2], 3))

    def digest(self) -> str:
        """A hash of the content, which does not depend on the folder that holds it."""
        digest = hashlib.sha256(self.splits.tobytes())
        cells = [] if isinstance(self.documents, Sequence | np.ndarray) else [self.documents]
        for column in (*self.metadata.columns, *cells):
            for chunk in column.chunks:
                digest.update(repr(chunk.to_pylist()).encode())
        if isinstance(self.documents, np.ndarray):
            digest.update(np.ascontiguousarray(self.documents).data)
        for path in self.documents if isinstance(self.documents, Sequence) else ():
            with reporting_damage(path), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def _text_column(table: Table, wanted: Sequence[str]) -> int:
    """Find the column that the user named, or `text`, or one far longer than every other."""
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


def _from_tables(parts: Sequence[object], splits: Sequence[int], source: Source) -> Corpus:
    tables = [frames.to_table([part], source.name) for part in parts]
    table = frames.to_table(tables, source.name)
    j = _text_column(table, source.columns)
    others = [k for k in range(len(table.columns)) if k != j and k not in table.lists]
    metadata = {table.names[k]: table.columns[k] for k in others}
    if table.find("id") in (None, j):
        metadata = {"id": np.arange(1, len(table) + 1)} | metadata
    texts, row_splits = table.columns[j].cast(pa.string()), np.repeat(splits, [*map(len, tables)])
    return Corpus(texts, pa.table(metadata), row_splits, of_images=False)


def _from_files(
    root: Path, found: list[folders.PathParts], source: Source, *, images: bool
) -> Corpus:
    places = dict.fromkeys(found, (TRAIN, "")) | folders.splits_and_classes(found)
    splits, labels = zip(*places.values(), strict=True)
    if not images and not any(splits):
        splits = tuple(folders.shard_splits(root, found))
    metadata = {"id": tuple(map("/".join, found))} | ({"label": labels} if any(labels) else {})
    paths = [root.joinpath(*parts) for parts in found]
    return Corpus(paths, pa.table(metadata), np.array(splits), images, source.encoding)


def _from_arrays(source: Source) -> Corpus:
    contents = readers.read(source.data, ReadRequest(source, "labelled"))
    if contents.x.ndim != 4:
        raise UsageError(f"{source.name} holds rows of numbers, and a model needs texts or images.")
    metadata = {"id": np.asarray(contents.row_ids)}
    if isinstance(labels := contents.y, np.ndarray) and labels.ndim == 1:
        metadata["label"] = (
            np.array(contents.class_names)[labels] if contents.class_names else labels
        )
    return Corpus(
        lazy.widened(contents.x), pa.table(metadata), contents.given_splits, of_images=True
    )


def _read(source: Source) -> Corpus:
    if isinstance(data := source.data, list) and all(isinstance(text, str) for text in data):
        data = pa.table({"text": pa.array(data, pa.string())})
    if hasattr(data, "columns"):
        return _from_tables([data], [TRAIN], source)
    if not (isinstance(data, str | os.PathLike) and (path := local_input(data)).exists()):
        return _from_arrays(source)
    root = path if path.is_dir() else path.parent
    found = folders.find_files(path) if path.is_dir() else [(path.name,)]
    images, tables, prose = (
        [parts for parts in found if readers.suffix_of(parts[-1]) in suffixes]
        for suffixes in (folders.IMAGES, _TABLES, _PROSE)
    )
    others = sorted({*found} - {*images, *tables, *prose})
    # A few notes may lie beside the data, so the kind of file with the most bytes is read.
    kind = max(
        (images, tables, prose, others),
        key=lambda files: sum(root.joinpath(*parts).stat().st_size + 1 for parts in files),
    )
    if kind is others or not kind:
        return _from_arrays(source)
    if kind is not tables:
        return _from_files(root, kind, source, images=kind is images)
    # The reader may shorten the cells of a column that no flag names.
    request = ReadRequest(dataclasses.replace(source, include=("text",)), "inputs")
    opened = [readers.open_file(root.joinpath(*parts), request)["x"] for parts in tables]
    return _from_tables(opened, folders.shard_splits(root, tables), source)


def read(source: Source, *, by_line: bool) -> Corpus:
    """Read a source. With `by_line`, each line of a single text file is a document."""
    with reporting_damage(source.name):
        corpus = _read(source)
    is_file = isinstance(corpus.documents, Sequence) and len(corpus.documents) == 1
    if by_line and is_file and not corpus.of_images:
        lines = pc.split_pattern(pa.array(corpus.text(0), pa.large_string()), "\n")
        texts = pc.list_flatten(lines).cast(pa.string())
        table = pa.table({"text": texts.filter(pc.not_equal(texts, ""))})
        corpus = _from_tables([table], [TRAIN], source)
    if TRAIN not in corpus.splits:  # A file such as test.txt, given alone, is there to train on.
        return dataclasses.replace(corpus, splits=np.full_like(corpus.splits, TRAIN))
    return corpus
