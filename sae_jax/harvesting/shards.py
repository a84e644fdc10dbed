"""Run a corpus through the model, and write its activations as shards."""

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
from sae_jax.harvesting.corpus import Corpus
from sae_jax.harvesting.hooked_model import DEVICE, ModelBatch, load
from sae_jax.harvesting.inputs import ImageProcessor, Tokeniser, TokenSequence
from sae_jax.harvesting.request import HarvestPlan, HarvestRequest
from sae_jax.resources import cores
from sae_jax.storage import files

_SHARD_NAMES = ("{:05}.arrow", "validation-{:05}.arrow", "test-{:05}.arrow")
_MIN_SHARD_TOKENS, _MAX_SHARD_BYTES, _TARGET_SHARDS = 2**15, 2**28, 200
_TOKENISED_CHARACTERS = 2**18
_MIN_GROUPS, _MAX_PASSAGE = 200, 16
_FLOAT16_RANGE = (0.01, 65_504)
"""If a shard's largest value is outside this range, float16 would lose small or large values."""


class _Input(NamedTuple):
    """A sequence or an image, which becomes one record of a shard."""

    document: int
    tokens: int
    sequence: TokenSequence | None = None


class _Shard(NamedTuple):
    """A shard that lacks only its activations."""

    path: Path
    columns: dict[str, pa.Array]
    batches: list[tuple[np.ndarray, ModelBatch]]
    tokens: np.ndarray


class _Harvester:
    def __init__(self, request: HarvestRequest, corpus: Corpus, folder: Path) -> None:
        self._request, self._corpus, self._folder = request, corpus, folder
        self._net = net = load(request.model, None, of_images=corpus.of_images)
        if not (request.hook or net.blocks):
            raise UsageError(f"Name a module of {request.model} with {flag('hook')}.")
        # A pooled row usually stands for the model's own embedding, so it takes the last layer.
        default = -1 if request.pool else (len(net.blocks) - 1) // 2
        self._hooks = [*dict.fromkeys(request.hook)] or [net.blocks[default]]
        # One small batch checks the hooks and gives their shapes.
        if corpus.of_images:
            self._images = ImageProcessor(net)
            ((_, self._pilot),) = self._images.batches([self._images.pixels(corpus.image(0))])
        else:
            self._texts = Tokeniser(net, request.context, pooled=bool(request.pool))
            ((_, self._pilot),) = self._texts.batches([self._texts.example_ids])
        taken = net.activations(self._pilot, self._hooks, request.pool)
        self._width = sum(rows.shape[1] for rows, _ in taken.values())
        self._image_tokens = max(len(rows) for rows, _ in taken.values())

    def _origin(self, hook: str) -> Origin:
        net, texts = self._net, None if self._corpus.of_images else self._texts
        return Origin(
            model_name=net.name,
            model_class_name=net.head,
            model_from_pretrained_kwargs={"revision": net.revision} if net.revision else {},
            hook_name=net.output_path(hook, self._pilot),
            context_size=texts.context if texts else None,
            prepend_bos=bool(texts and texts.has_bos),
            exclude_special_tokens=texts.special if texts else [],
            dataset_path=self._request.data,
            hook=hook,
            pool=self._request.pool,
            of_images=self._corpus.of_images,
        )

    def _sequences(self, documents: Iterable[int]) -> Iterator[_Input]:
        """Tokenise many texts at a time. Pooling takes only the first sequence of each."""
        most = 1 if self._request.pool else None
        pieces = ((n, p) for n in documents for p in itertools.islice(self._corpus.text(n), most))
        for first in pieces:
            chunk, size = [first], len(first[1])
            while size < _TOKENISED_CHARACTERS and (piece := next(pieces, None)):
                chunk.append(piece)
                size += len(piece[1])
            numbers, texts = zip(*chunk, strict=True)
            for number, sequences in zip(numbers, self._texts.sequences(texts), strict=True):
                yield from (_Input(number, len(one.ends), one) for one in sequences[:most])

    def _inputs(self, split: int) -> Iterator[_Input]:
        """Yield a split's inputs, up to its share of the limit on tokens."""
        documents, left = np.flatnonzero(self._corpus.splits == split), np.inf
        if self._request.tokens:
            left = self._request.tokens * len(documents) / len(self._corpus.splits)
            # Files and tables are often sorted by class, so the first ones are no fair sample.
            documents = np.random.RandomState(0).permutation(documents)
        numbers = documents.tolist()
        images = (_Input(number, self._image_tokens) for number in numbers)
        for one in images if self._corpus.of_images else self._sequences(numbers):
            if (left := left - one.tokens) < 0:
                return
            yield one

    def _count(self) -> tuple[list[np.ndarray], int]:
        """Count the tokens of each input in each split, and the bytes of all shards."""
        is_pooled, written = bool(self._request.pool), self._folder.glob("*.arrow")
        row = self._width * (4 if is_pooled or self._request.dtype == "float32" else 2)
        picture = self._pilot.inputs["pixel_values"].numel() // 8 if self._corpus.of_images else 0
        free = shutil.disk_usage(self._folder).free + sum(path.stat().st_size for path in written)
        counts, size = [list[int]() for _ in _SHARD_NAMES], 0
        for split in range(len(counts)):
            for _, tokens, _ in self._inputs(split):
                counts[split].append(tokens)
                size += row * (1 if is_pooled else tokens) + (picture or 12 * tokens)
                if size > free:
                    raise UsageError(
                        f"The shards need more than the {free / 1e9:,.1f} GB that are free in "
                        f"{self._folder}. Give another folder, or {flag('tokens')} below "
                        f"{sum(map(sum, counts)):,}."
                    )
        if not counts[0]:
            fix = f" Raise {flag('tokens')}." if self._request.tokens else ""
            raise UsageError(f"There is nothing to take from {self._request.data}.{fix}")
        return [np.array(tokens, int) for tokens in counts], size

    def _prepare(self, path: Path, inputs: list[_Input], groups: np.ndarray) -> _Shard:
        documents, tokens, sequences = zip(*inputs, strict=True)
        if self._corpus.of_images:
            with ThreadPoolExecutor(cores()) as pool:
                pixels = [*pool.map(self._images.pixels, pool.map(self._corpus.image, documents))]
                jpegs = [np.frombuffer(p, "u1") for p in pool.map(self._images.to_jpeg, pixels)]
            columns = {harvested.PICTURE: pa.array(jpegs, pa.list_(pa.uint8()))}
            batches = self._images.batches(pixels)
        else:
            ids, texts, ends = zip(*sequences, strict=True)
            columns = {
                "groups": pa.array(groups),
                harvested.TEXT: pa.array(texts, pa.string()),
                harvested.TOKEN_IDS: pa.array(ids, pa.list_(pa.int32())),
                harvested.TOKEN_ENDS: pa.array(ends, pa.list_(pa.int32())),
            }
            batches = self._texts.batches(ids)
        # A file's name repeats for all its sequences. As an id, it would make the file one group.
        are_files = isinstance(self._corpus.documents, Sequence) and not self._corpus.of_images
        renamed = {"id": "file"} if are_files and not self._request.pool else {}
        renamed |= {name: f"source_{name}" for name in (*columns, *self._hooks)}
        metadata = self._corpus.metadata.take([*documents])
        kept = {renamed.get(name, name): metadata[name] for name in metadata.column_names}
        return _Shard(path, kept | columns, [*batches], np.array(tokens))

    def _shards(self, lengths: list[np.ndarray]) -> Iterator[_Shard | int]:
        """Prepare each shard or, if it is written already, yield its number of tokens."""
        # A group is held out as a whole. It is a document or, where those are few, a passage of
        # consecutive sequences.
        are_few, done = len(self._corpus.splits) < _MIN_GROUPS, 0
        passage = int(np.clip(sum(map(sum, lengths)) // _MIN_GROUPS, 1, _MAX_PASSAGE))
        for split, name in enumerate(_SHARD_NAMES):
            inputs, first = self._inputs(split), 0
            for number, length in enumerate(lengths[split].tolist()):
                some = [*itertools.islice(inputs, length)]
                if (path := self._folder / name.format(number)).exists():
                    yield sum(one.tokens for one in some)
                elif are_few:
                    yield self._prepare(path, some, done + (first + np.arange(length)) // passage)
                else:
                    yield self._prepare(path, some, np.array([one.document for one in some]))
                first += length
            done += first

    def _column(self, hook: str, by_input: Mapping[int, torch.Tensor]) -> pa.Array:
        rows = torch.cat(parts := [by_input[n] for n in range(len(by_input))])
        if not (peak := max(rows.max().item(), -rows.min().item())) < np.inf:
            raise UsageError(f"{self._net.name} gives NaN or an infinity at {hook}.")
        dtype = self._request.dtype or ("float32" if self._request.pool else "float16")
        is_half = dtype == "float16" and _FLOAT16_RANGE[0] < peak < _FLOAT16_RANGE[1]
        values = (rows.half() if is_half else rows.float()).cpu().numpy()
        vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        starts = np.cumsum([0, *map(len, parts)], dtype=np.int32)
        return vectors if self._request.pool else pa.ListArray.from_arrays(starts, vectors)

    def _write(self, shard: _Shard, rows: Mapping[str, dict[int, torch.Tensor]], meta: str) -> None:
        columns = shard.columns | {hook: self._column(hook, rows[hook]) for hook in rows}
        table = pa.table(columns, metadata={harvested.KEY: meta}).combine_chunks()
        with files.atomic(shard.path) as scratch, pa.ipc.new_file(scratch, table.schema) as file:
            file.write_table(table)

    def run(self) -> Iterator[HarvestPlan | int]:
        counts, size = self._count()
        tokens, records = sum(int(split.sum()) for split in counts), sum(map(len, counts))
        per_shard = max(tokens // _TARGET_SHARDS, _MIN_SHARD_TOKENS)
        per_shard = max(1, min(per_shard, _MAX_SHARD_BYTES * tokens // size))
        if self._corpus.of_images:  # A shard's images are held in memory as floats.
            images = max(1, _MAX_SHARD_BYTES // self._pilot.inputs["pixel_values"].nbytes)
            per_shard = min(per_shard, images * self._image_tokens)
        lengths = [np.unique_counts(np.cumsum(split) // per_shard).counts for split in counts]
        origins = {hook: self._origin(hook) for hook in self._hooks}
        meta = json.dumps(harvested.ShardMetadata(origins=origins, shards=sum(map(len, lengths))))
        rows = records if self._request.pool else tokens
        yield HarvestPlan(self._hooks, rows, tokens, size, DEVICE.type, self._net.revision)

        # While the model runs, the next shard is prepared and the previous one is written.
        shards, written = self._shards(lengths), Future[None]()
        written.set_result(None)
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            upcoming = reader.submit(next, shards, None)
            while (shard := upcoming.result()) is not None:
                upcoming = reader.submit(next, shards, None)
                if isinstance(shard, int):
                    yield shard
                    continue
                by_hook = collections.defaultdict[str, dict[int, torch.Tensor]](dict)
                for numbers, batch in shard.batches:
                    taken = self._net.activations(batch, self._hooks, self._request.pool)
                    for hook, (values, sizes) in taken.items():
                        parts = values.split(sizes.tolist())
                        by_hook[hook].update(zip(numbers.tolist(), parts, strict=True))
                    yield int(shard.tokens[numbers].sum())
                written.result()
                written = writer.submit(self._write, shard, by_hook, meta)
            written.result()


def write(request: HarvestRequest, corpus: Corpus, folder: Path) -> Iterator[HarvestPlan | int]:
    """Write the missing shards. Yields the plan, and then the tokens of each finished batch."""
    try:
        yield from _Harvester(request, corpus, folder).run()
    except torch.OutOfMemoryError:
        raise UsageError(
            f"{request.model} does not fit on the {DEVICE.type} device with this "
            f"{flag('context')}. Lower it, or free the device."
        ) from None
