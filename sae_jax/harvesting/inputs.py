"""Turn texts and images into a model's inputs, with its own tokeniser or image processor."""

import functools
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from sae_jax.errors import UsageError, flag
from sae_jax.harvesting.hooked_model import CAUSAL, DEVICE, HookedModel, ModelBatch, loading

_DEFAULT_CONTEXT, _POOLED_CONTEXT = 128, 512
_BATCH_TOKENS = 2048 if DEVICE.type == "cpu" else 16_384
_JPEG_QUALITY = 90


class TokenSequence(NamedTuple):
    ids: list[int]
    """These include the special tokens."""
    text: str
    ends: list[int]
    """Where each ordinary token ends in the text."""


class Tokeniser:
    def __init__(self, model: HookedModel, context: int | None, *, pooled: bool = False) -> None:
        self.backend = model.tokeniser
        self.special = sorted(self.backend.all_special_ids)
        bare = self.backend("a", add_special_tokens=False)["input_ids"]
        if not bare:
            raise UsageError(f"The model {model.name} has no tokeniser among its files.")
        marked, bos = self.backend("a")["input_ids"], self.backend.bos_token_id
        self._prefix = marked[: marked.index(bare[0])]
        self._suffix = marked[len(self._prefix) + len(bare) :]
        # A causal model's first token gets a huge activation, so a special token goes first.
        if model.head == CAUSAL and not self._prefix and bos is not None:
            self._prefix = [bos]
        self.has_bos = bool(self._prefix)
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        most: int = min(filter(None, (self.backend.model_max_length, positions)))
        self.context = context or min(most, _POOLED_CONTEXT if pooled else _DEFAULT_CONTEXT)
        self._capacity = self.context - len(self._prefix) - len(self._suffix)
        if self._capacity < 1 or self.context > most:
            raise UsageError(
                f"{flag('context')}={context} is not possible: {model.name} takes from "
                f"{self.context - self._capacity + 1} to {most:,} tokens, with its special ones."
            )

    @property
    def example_ids(self) -> list[int]:
        """A short sequence, with which to try the model."""
        word = min({*range(len(self.special) + 1)} - {*self.special})
        return [*self._prefix, *[word] * min(3, self._capacity), *self._suffix]

    def sequences(self, texts: Sequence[str]) -> list[list[TokenSequence]]:
        """Cut each text into as many sequences as it needs."""
        has_offsets, found, special = self.backend.is_fast, [], set(self.special)
        encoded = self.backend(
            [*texts], add_special_tokens=False, return_offsets_mapping=has_offsets, verbose=False
        )
        for number, (text, ids) in enumerate(zip(texts, encoded["input_ids"], strict=True)):
            if has_offsets:
                ends = [end for _, end in encoded["offset_mapping"][number]]
            else:
                words = self.backend.convert_ids_to_tokens(ids)
                text, ends = "".join(words), np.cumsum([*map(len, words)]).tolist()
            sequences, first = [], 0
            for start in range(0, len(ids), self._capacity):
                part, places = (x[start : start + self._capacity] for x in (ids, ends))
                kept = [e - first for i, e in zip(part, places, strict=True) if i not in special]
                if kept:
                    whole = [*self._prefix, *part, *self._suffix]
                    sequences.append(TokenSequence(whole, text[first : places[-1]], kept))
                first = places[-1]
            found.append(sequences)
        return found

    def batches(
        self, sequences: Sequence[Sequence[int]], tokens: int = _BATCH_TOKENS
    ) -> Iterator[tuple[np.ndarray, ModelBatch]]:
        """Batch sequences of similar length. Yields their numbers, and the batch."""
        order = np.argsort([-len(ids) for ids in sequences], kind="stable")
        while len(order):
            length = len(sequences[int(order[0])])
            chosen, order = np.split(order, [max(1, tokens // length)])
            members = [sequences[n] for n in chosen.tolist()]
            ids = np.full((len(chosen), length), self.backend.pad_token_id or 0)
            real = np.arange(length) < np.array([[len(one)] for one in members])
            ids[real] = np.concatenate(members)
            arrays = ids, real.astype(int), real & ~np.isin(ids, self.special)
            input_ids, mask, ordinary = (torch.from_numpy(array).to(DEVICE) for array in arrays)
            yield chosen, ModelBatch({"input_ids": input_ids, "attention_mask": mask}, ordinary)


class ImageProcessor:
    def __init__(self, model: HookedModel) -> None:
        with loading(model.name):
            self._backend = transformers.AutoImageProcessor.from_pretrained(
                model.name, **model.options
            )

    def pixels(self, image: np.ndarray) -> torch.Tensor:
        """Resize, crop and normalise an image, which gives (3, height, width)."""
        return self._backend(Image.fromarray(image), return_tensors="pt")["pixel_values"][0]

    @functools.cached_property
    def _black_and_white(self) -> list[torch.Tensor]:
        plain = (self.pixels(np.full((64, 64, 3), level, np.uint8)) for level in (0, 255))
        return [pixels[:, :1, :1] for pixels in plain]

    def to_jpeg(self, pixels: torch.Tensor) -> bytes:
        """Encode what the model sees as a JPEG file."""
        black, white = self._black_and_white
        levels = (255 * (pixels - black) / (white - black)).round().clamp(0, 255).byte()
        image = Image.fromarray(levels.permute(1, 2, 0).numpy())
        image.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        return file.getvalue()

    def from_jpeg(self, picture: bytes) -> torch.Tensor:
        black, white = self._black_and_white
        levels = torch.tensor(np.asarray(Image.open(io.BytesIO(picture)))).permute(2, 0, 1)
        return black + (white - black) * levels / 255

    def batches(self, images: Sequence[torch.Tensor]) -> Iterator[tuple[np.ndarray, ModelBatch]]:
        """Batch images of equal size. Yields their numbers, and the batch."""
        shapes = np.array([image.shape for image in images])
        for shape in np.unique(shapes, axis=0):
            same = np.flatnonzero((shapes == shape).all(axis=1))
            step = max(1, _BATCH_TOKENS * 16**2 // int(np.prod(shape[1:])))
            for chosen in np.split(same, range(step, len(same), step)):
                pixels = torch.stack([images[n] for n in chosen.tolist()]).to(DEVICE)
                yield chosen, ModelBatch({"pixel_values": pixels}, None)
