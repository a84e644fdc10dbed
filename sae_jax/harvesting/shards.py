"""In the model's process: run a corpus through the model, and write its shards."""

import collections
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from sae_jax.data import harvested
from sae_jax.data.harvested import Origin
from sae_jax.errors import UsageError, flag
from sae_jax.harvesting import network
from sae_jax.harvesting.corpus import Corpus
from sae_jax.harvesting.inputs import Preprocessor, Tokeniser, TokenSequence
from sae_jax.harvesting.network import Batch
from sae_jax.harvesting.request import HarvestPlan, HarvestRequest
from sae_jax.resources import cores
from sae_jax.storage import files

_SHARD_NAMES = ("{:05}.arrow", "validation-{:05}.arrow", "test-{:05}.arrow")
_SHARD_TOKENS, _SHARD_BYTES, _USUAL_SHARDS = 2**15, 2**28, 200
_TOKENISED_CHARACTERS = 2**18
_FEWEST_DOCUMENTS, _LONGEST_PASSAGE = 200, 16
"""Fewer documents are held out in passages of at most so many sequences."""
_FLOAT16_RANGE = (0.01, 65_504)
"""Of a shard's largest value. Outside it, 16 bits would lose the small values or the large."""


class _Record(NamedTuple):
    """A sequence, or an image."""

    document: int
    tokens: int
    sequence: TokenSequence | None = None


class _Prepared(NamedTuple):
    path: Path
    columns: dict[str, pa.Array]
    batches: list[tuple[np.ndarray, Batch]]
    tokens: np.ndarray


def _lists(cells: Sequence[Sequence[int]], kind: pa.DataType) -> pa.Array:
    return pa.array(cells, pa.list_(kind))


class _Harvester:
    def __init__(self, request: HarvestRequest, corpus: Corpus, folder: Path) -> None:
        self._request, self._corpus, self._folder = request, corpus, folder
        self._network = net = network.load(request.model, None, of_images=corpus.of_images)
        if not (request.hook or net.blocks):
            raise UsageError(f"Name a module of {request.model} with {flag('hook')}.")
        # A pooled row usually stands for the model's own embedding.
        usual = net.blocks[-1 if request.pool else (len(net.blocks) - 1) // 2 :][:1]
        self._hooks = [*dict.fromkeys(request.hook)] or usual
        if corpus.of_images:
            self._images = Preprocessor(net)
            ((_, self._probe),) = self._images.batches([self._images.pixels(corpus.image(0))])
        else:
            self._texts = Tokeniser(net, request.context, pooled=bool(request.pool))
            ((_, self._probe),) = self._texts.batches([self._texts.example])
        found = net.activations(self._probe, self._hooks, request.pool)
        self._width = sum(rows.shape[1] for rows, _ in found.values())
        self._image_tokens = max(len(rows) for rows, _ in found.values())

    def _origin(self, hook: str) -> Origin:
        net, texts = self._network, None if self._corpus.of_images else self._texts
        return Origin(
            model_name=net.name,
            model_class_name=net.head,
            model_from_pretrained_kwargs={"revision": net.revision} if net.revision else {},
            hook_name=net.source_of(hook, self._probe),
            context_size=texts.context if texts else None,
            prepend_bos=bool(texts and texts.has_bos),
            exclude_special_tokens=texts.special if texts else [],
            dataset_path=self._request.data,
            hook=hook,
            pool=self._request.pool,
            of_images=self._corpus.of_images,
        )

    def _sequences(self, documents: Iterable[int]) -> Iterator[_Record]:
        most = 1 if self._request.pool else None
        pieces = ((n, p) for n in documents for p in itertools.islice(self._corpus.text(n), most))
        while True:
            some, size = list[tuple[int, str]](), 0
            while size < _TOKENISED_CHARACTERS and (piece := next(pieces, None)):
                some.append(piece)
                size += len(piece[1])
            if not some:
                return
            numbers, texts = zip(*some, strict=True)
            for number, own in zip(numbers, self._texts.sequences(texts), strict=True):
                yield from (_Record(number, len(one.ends), one) for one in own[:most])

    def _records(self, split: int) -> Iterator[_Record]:
        """Within the limit on tokens, of which each split gets its share."""
        documents, left = np.flatnonzero(self._corpus.splits == split), np.inf
        if self._request.tokens:
            left = self._request.tokens * len(documents) / len(self._corpus.splits)
            # Files and tables are often sorted by class.
            documents = np.random.RandomState(0).permutation(documents)
        numbers = documents.tolist()
        images = (_Record(number, self._image_tokens) for number in numbers)
        for record in images if self._corpus.of_images else self._sequences(numbers):
            if (left := left - record.tokens) < 0:
                return
            yield record

    def _count(self) -> tuple[list[np.ndarray], int]:
        """The tokens of each split's records, and the bytes of their shards."""
        is_pooled, done = bool(self._request.pool), self._folder.glob("*.arrow")
        row = self._width * (4 if is_pooled or self._request.dtype == "float32" else 2)
        picture = self._probe.inputs["pixel_values"].numel() // 8 if self._corpus.of_images else 0
        free = shutil.disk_usage(self._folder).free + sum(path.stat().st_size for path in done)
        counts, size = [list[int]() for _ in _SHARD_NAMES], 0
        for split, own in enumerate(counts):
            for record in self._records(split):
                own.append(record.tokens)
                size += row * (1 if is_pooled else record.tokens) + (picture or 12 * record.tokens)
                if size > free:
                    raise UsageError(
                        f"The shards need more than the {free / 1e9:,.1f} GB that are free in "
                        f"{self._folder}. Give another folder, or {flag('tokens')} below "
                        f"{sum(map(sum, counts)):,}."
                    )
        if not counts[0]:
            fix = f" Raise {flag('tokens')}." * bool(self._request.tokens)
            raise UsageError(f"There is nothing to take from {self._request.data}.{fix}")
        return [np.array(own, int) for own in counts], size

    def _prepared(self, path: Path, records: list[_Record], groups: np.ndarray) -> _Prepared:
        about = self._corpus.about.take([record.document for record in records])
        if self._corpus.of_images:
            with ThreadPoolExecutor(cores()) as threads:
                images = threads.map(self._corpus.image, (record.document for record in records))
                pixels = [*threads.map(self._images.pixels, images)]
                pictures = [
                    np.frombuffer(p, "u1") for p in threads.map(self._images.picture, pixels)
                ]
            columns = {harvested.PICTURE: _lists(pictures, pa.uint8())}  # type: ignore[arg-type]
            batches = self._images.batches(pixels)
        else:
            ids, texts, ends = zip(*(r.sequence for r in records if r.sequence), strict=True)
            columns = {
                "groups": pa.array(groups),
                harvested.TEXT: pa.array(texts, pa.string()),
                harvested.TOKEN_IDS: _lists(ids, pa.int32()),
                harvested.TOKEN_ENDS: _lists(ends, pa.int32()),
            }
            batches = self._texts.batches(ids)
        # An id that repeats would hold a whole file out together, and name no row.
        is_cut = isinstance(self._corpus.documents, Sequence) and not self._corpus.of_images
        renamed = {"id": "file"} if is_cut and not self._request.pool else {}
        renamed |= {name: f"source_{name}" for name in (*columns, *self._hooks)}
        own = {renamed.get(name, name): about[name] for name in about.column_names}
        tokens = np.array([record.tokens for record in records])
        return _Prepared(path, own | columns, [*batches], tokens)

    def _shards(self, sizes: list[np.ndarray], passage: int | None) -> Iterator[_Prepared | int]:
        """Each shard's inputs or, if it is written already, its number of tokens."""
        groups = 0
        for split, (name, own) in enumerate(zip(_SHARD_NAMES, sizes, strict=True)):
            records, first = self._records(split), 0
            for number, size in enumerate(own.tolist()):
                some = [*itertools.islice(records, size)]
                places, documents = first + np.arange(size), [record.document for record in some]
                numbers = groups + places // passage if passage else np.array(documents)
                if (path := self._folder / name.format(number)).exists():
                    yield sum(record.tokens for record in some)
                else:
                    yield self._prepared(path, some, numbers)
                first += size
            groups += first

    def _vectors(self, hook: str, parts: list[torch.Tensor]) -> pa.Array:
        rows = torch.cat(parts)
        if not (top := max(rows.max().item(), -rows.min().item())) < np.inf:
            raise UsageError(f"{self._network.name} gives NaN or an infinity at {hook}.")
        is_narrow = self._request.dtype == "float16" or not (
            self._request.dtype or self._request.pool
        )
        rows = (
            rows.half()
            if is_narrow and _FLOAT16_RANGE[0] < top < _FLOAT16_RANGE[1]
            else rows.float()
        )
        vectors = pa.FixedSizeListArray.from_arrays(rows.cpu().numpy().ravel(), rows.shape[1])
        starts = np.cumsum([0, *map(len, parts)], dtype=np.int32)
        return vectors if self._request.pool else pa.ListArray.from_arrays(starts, vectors)

    def _write(
        self, shard: _Prepared, rows: Mapping[str, dict[int, torch.Tensor]], mark: str
    ) -> None:
        in_order = {hook: [own[n] for n in range(len(own))] for hook, own in rows.items()}
        vectors = {hook: self._vectors(hook, parts) for hook, parts in in_order.items()}
        table = pa.table(shard.columns | vectors, metadata={harvested.KEY: mark}).combine_chunks()
        with files.atomic(shard.path) as scratch, pa.ipc.new_file(scratch, table.schema) as file:
            file.write_table(table)

    def run(self) -> Iterator[HarvestPlan | int]:
        counts, size = self._count()
        tokens, records = sum(int(own.sum()) for own in counts), sum(map(len, counts))
        most = np.clip(tokens // _USUAL_SHARDS, _SHARD_TOKENS, None)
        most = max(1, min(most, _SHARD_BYTES * tokens // size))
        if self._corpus.of_images:  # A shard's images are held as floats.
            most = min(
                most,
                max(1, _SHARD_BYTES // self._probe.inputs["pixel_values"].nbytes)
                * self._image_tokens,
            )
        sizes = [np.unique_counts(np.cumsum(own) // most).counts for own in counts]
        origins = {hook: self._origin(hook) for hook in self._hooks}
        mark = json.dumps(harvested.Record(origins=origins, shards=sum(map(len, sizes))))
        rows = records if self._request.pool else tokens
        yield HarvestPlan(
            self._hooks, rows, tokens, size, network.DEVICE.type, self._network.revision
        )

        are_few = len(self._corpus.splits) < _FEWEST_DOCUMENTS
        passage = (
            int(np.clip(records // _FEWEST_DOCUMENTS, 1, _LONGEST_PASSAGE)) if are_few else None
        )
        shards = self._shards(sizes, passage)
        # The next shard is prepared, and the last one written, while the model runs.
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            upcoming, written = reader.submit(next, shards, None), Future[None]()
            written.set_result(None)
            while (shard := upcoming.result()) is not None:
                upcoming = reader.submit(next, shards, None)
                if isinstance(shard, int):
                    yield shard
                    continue
                found = collections.defaultdict[str, dict[int, torch.Tensor]](dict)
                for numbers, batch in shard.batches:
                    taken = self._network.activations(batch, self._hooks, self._request.pool)
                    for hook, (values, lengths) in taken.items():
                        parts = values.split(lengths.tolist())
                        found[hook].update(zip(numbers.tolist(), parts, strict=True))
                    yield int(shard.tokens[numbers].sum())
                written.result()
                written = writer.submit(self._write, shard, found, mark)
            written.result()


def write(request: HarvestRequest, corpus: Corpus, folder: Path) -> Iterator[HarvestPlan | int]:
    """First the plan, and then the number of tokens each time that some are done."""
    try:
        yield from _Harvester(request, corpus, folder).run()
    except torch.OutOfMemoryError:
        raise UsageError(
            f"{request.model} does not fit on the {network.DEVICE.type} device with this "
            f"{flag('context')}. Lower it, or free the device."
        ) from None
