"""From texts and images to a model's inputs, by its own tokeniser or preprocessing."""

import functools
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from sae_jax.errors import UsageError, flag
from sae_jax.harvesting.network import CAUSAL, DEVICE, Batch, Network, loading

_USUAL_CONTEXT, _POOLED_CONTEXT = 128, 512
_BATCH_TOKENS = 2048 if DEVICE.type == "cpu" else 16_384
_JPEG_QUALITY = 90


class TokenSequence(NamedTuple):
    ids: list[int]
    """With the special tokens."""
    text: str
    ends: list[int]
    """Where each ordinary token ends in the text."""


class Tokeniser:
    def __init__(self, network: Network, context: int | None, *, pooled: bool = False) -> None:
        self.library = network.tokeniser
        self.special = sorted(self.library.all_special_ids)
        bare = self.library("a", add_special_tokens=False)["input_ids"]
        if not bare:
            raise UsageError(f"The model {network.name} has no tokeniser among its files.")
        marked, bos = self.library("a")["input_ids"], self.library.bos_token_id
        self._before = marked[: marked.index(bare[0])]
        self._after = marked[len(self._before) + len(bare) :]
        # Whatever stands first in a causal model gets a huge activation, so a marker should.
        if network.head == CAUSAL and not self._before and bos is not None:
            self._before = [bos]
        self.has_bos = bool(self._before)
        positions = getattr(network.config.get_text_config(), "max_position_embeddings", None)
        most: int = min(filter(None, (self.library.model_max_length, positions)))
        self.context = context or min(most, _POOLED_CONTEXT if pooled else _USUAL_CONTEXT)
        self._room = self.context - len(self._before) - len(self._after)
        if self._room < 1 or self.context > most:
            raise UsageError(
                f"{flag('context')}={context} is not possible: {network.name} takes from "
                f"{self.context - self._room + 1} to {most:,} tokens, with its special ones."
            )

    @property
    def example(self) -> list[int]:
        """A short sequence, with which to try the model."""
        word = min({*range(len(self.special) + 1)} - {*self.special})
        return [*self._before, *[word] * min(3, self._room), *self._after]

    def sequences(self, texts: Sequence[str]) -> list[list[TokenSequence]]:
        """Each text, cut into as many sequences as it needs."""
        has_places, found, special = self.library.is_fast, [], set(self.special)
        coded = self.library(
            [*texts], add_special_tokens=False, return_offsets_mapping=has_places, verbose=False
        )
        for number, (text, ids) in enumerate(zip(texts, coded["input_ids"], strict=True)):
            if has_places:
                ends = [end for _, end in coded["offset_mapping"][number]]
            else:
                words = self.library.convert_ids_to_tokens(ids)
                text, ends = "".join(words), np.cumsum([*map(len, words)]).tolist()
            own, first = [], 0
            for start in range(0, len(ids), self._room):
                part, places = ids[start : start + self._room], ends[start : start + self._room]
                kept = [e - first for i, e in zip(part, places, strict=True) if i not in special]
                whole = [*self._before, *part, *self._after]
                own += [TokenSequence(whole, text[first : places[-1]], kept)] * bool(kept)
                first = places[-1]
            found.append(own)
        return found

    def batches(
        self, sequences: Sequence[Sequence[int]], tokens: int = _BATCH_TOKENS
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Each batch with its sequences' numbers. Those of like length go together."""
        order = np.argsort([-len(ids) for ids in sequences], kind="stable")
        while len(order):
            length = len(sequences[int(order[0])])
            chosen, order = np.split(order, [max(1, tokens // length)])
            own = [sequences[n] for n in chosen.tolist()]
            ids = np.full((len(chosen), length), self.library.pad_token_id or 0)
            real = np.arange(length) < np.array([[len(one)] for one in own])
            ids[real] = np.concatenate(own)
            arrays = ids, real.astype(int), real & ~np.isin(ids, self.special)
            tokens_, mask, ordinary = (torch.from_numpy(array).to(DEVICE) for array in arrays)
            yield chosen, Batch({"input_ids": tokens_, "attention_mask": mask}, ordinary)


class Preprocessor:
    def __init__(self, network: Network) -> None:
        with loading(network.name):
            self._library = transformers.AutoImageProcessor.from_pretrained(
                network.name, **network.where
            )

    def pixels(self, image: np.ndarray) -> torch.Tensor:
        """(3, height, width), resized, cropped and normalised."""
        return self._library(Image.fromarray(image), return_tensors="pt")["pixel_values"][0]

    @functools.cached_property
    def _black_and_white(self) -> list[torch.Tensor]:
        plain = (self.pixels(np.full((64, 64, 3), level, np.uint8)) for level in (0, 255))
        return [pixels[:, :1, :1] for pixels in plain]

    def picture(self, pixels: torch.Tensor) -> bytes:
        """What the model sees, as a JPEG file."""
        black, white = self._black_and_white
        levels = (255 * (pixels - black) / (white - black)).round().clamp(0, 255).byte()
        image = Image.fromarray(levels.permute(1, 2, 0).numpy())
        image.save(file := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        return file.getvalue()

    def from_picture(self, picture: bytes) -> torch.Tensor:
        black, white = self._black_and_white
        levels = torch.tensor(np.asarray(Image.open(io.BytesIO(picture)))).permute(2, 0, 1)
        return black + (white - black) * levels / 255

    def batches(self, images: Sequence[torch.Tensor]) -> Iterator[tuple[np.ndarray, Batch]]:
        """Each batch with its images' numbers. Only those of one size go together."""
        shapes = np.array([image.shape for image in images])
        for shape in np.unique(shapes, axis=0):
            same = np.flatnonzero((shapes == shape).all(axis=1))
            step = max(1, _BATCH_TOKENS * 16**2 // int(np.prod(shape[1:])))
            for chosen in np.split(same, range(step, len(same), step)):
                pixels = torch.stack([images[n] for n in chosen.tolist()]).to(DEVICE)
                yield chosen, Batch({"pixel_values": pixels}, None)
