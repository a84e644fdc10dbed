"""Replace a hook's activations, and measure how the model's output changes."""

import functools

import numpy as np
import pyarrow as pa
import torch

from sae_jax.data import harvested
from sae_jax.data.harvested import Origin
from sae_jax.harvesting.hooked_model import CAUSAL, DEVICE, MASKED, ModelBatch, load_origin
from sae_jax.harvesting.inputs import ImageProcessor, Tokeniser

_BATCH_TOKENS = 128 if DEVICE.type == "cpu" else 2048
"""Batches are small, because each token has a logit for every word of the vocabulary."""
_MASKED_SHARE = 0.15
_CACHED_BYTES = 2**30


class Splicer:
    """Splices rows into the model, on a fixed set of held-out inputs.

    `rows` has the activations of the ordinary tokens at the hook, and then those at a transcoder's
    target. The last entry is the one that is replaced.
    """

    def __init__(self, origin: Origin, inputs: pa.Table) -> None:
        self._net = net = load_origin(origin)
        hooks = [origin["hook"], *filter(None, [origin.get("target")])]
        self._hook, self._count, self._cache = hooks[-1], len(inputs), dict[int, torch.Tensor]()
        is_classifier = "Classification" in type(net.model).__name__ and net.tower is net.base
        self._has_logits = net.head in (CAUSAL, MASKED) or is_classifier
        if origin["of_images"]:
            images, pictures = ImageProcessor(net), inputs[harvested.PICTURE].to_pylist()
            batches = images.batches([images.from_jpeg(bytes(one)) for one in pictures])
        else:
            texts = Tokeniser(net, origin["context_size"])
            batches = texts.batches(inputs[harvested.TOKEN_IDS].to_pylist(), _BATCH_TOKENS)
        self._batches = [(numbers, *self._with_labels(batch)) for numbers, batch in batches]
        taken = [net.activations(batch, hooks) for _, batch, _ in self._batches]
        self.rows = [torch.cat([one[h][0] for one in taken]).float().cpu().numpy() for h in hooks]
        self._sizes = [len(one[self._hook][0]) for one in taken]

    def _with_labels(self, batch: ModelBatch) -> tuple[ModelBatch, torch.Tensor | None]:
        """The batch to run and, for a language model, the token to predict at each place or -1."""
        if self._net.head not in (CAUSAL, MASKED) or batch.ordinary is None:
            return batch, None
        ids = batch.inputs["input_ids"]
        if self._net.head == CAUSAL:
            has_next = torch.nn.functional.pad(batch.inputs["attention_mask"][:, 1:], (0, 1)) > 0
            return batch, torch.where(batch.ordinary & has_next, ids.roll(-1, 1), -1)
        draws = torch.rand(ids.shape, generator=torch.Generator().manual_seed(int(ids.sum())))
        is_masked = batch.ordinary & (draws < _MASKED_SHARE).to(ids.device)
        masked = {"input_ids": torch.where(is_masked, self._net.tokeniser.mask_token_id, ids)}
        labels = torch.where(is_masked, ids, -1)
        return ModelBatch({**batch.inputs, **masked}, batch.ordinary & ~is_masked), labels

    def _run(self, batch: ModelBatch, labels: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """The log probabilities or last hidden states that are scored, and each one's input."""
        net, (inputs, _) = self._net, batch
        values = net.model(**inputs).logits if self._has_logits else net.tower(**inputs)[0]
        if values.ndim != 3:
            values = values.flatten(2).transpose(1, 2) if values.ndim > 3 else values[:, None]
        if labels is not None:
            is_scored = labels >= 0
        elif "attention_mask" in inputs and values.shape[1] > 1:
            is_scored = inputs["attention_mask"] > 0
        else:
            is_scored = torch.ones_like(values[..., 0], dtype=torch.bool)
        values = values[is_scored].float()
        return values.log_softmax(1) if self._has_logits else values, is_scored.nonzero()[:, 0]

    def _intact_outputs(self, number: int) -> torch.Tensor:
        """These are the same for every trial, so they are cached as far as memory allows."""
        if (outputs := self._cache.get(number)) is None:
            outputs = self._run(*self._batches[number][1:])[0]
            if sum(kept.nbytes for kept in self._cache.values()) + outputs.nbytes < _CACHED_BYTES:
                self._cache[number] = outputs.cpu()
        return outputs

    def _replace(self, batch: ModelBatch, rows: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        value = value.clone(memory_format=torch.contiguous_format)
        view, ordinary = self._net.tokens(self._hook, value, batch)
        view[ordinary] = rows.to(value)
        return value

    def _measure(
        self, intact: torch.Tensor, spliced: torch.Tensor, labels: torch.Tensor | None
    ) -> dict[str, list[torch.Tensor]]:
        """What each token adds to the numerator and the denominator of each measure."""
        gaps, ones = intact - spliced, intact.new_ones(len(intact))
        if not self._has_logits:
            return {"output_fvu": [x.square().sum(1) for x in (gaps, intact - intact.mean(0))]}
        terms = {"kl": [torch.linalg.vecdot(intact.exp(), gaps), ones]}
        if labels is not None:
            correct = torch.arange(len(intact)), labels[labels >= 0]
            terms |= {"ce_increase": [gaps[correct], ones], "ce": [-spliced[correct], ones]}
        return terms

    @torch.inference_mode()
    def splice(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Run with `rows` at the hook. Returns each measure's two sums for every input."""
        measures: dict[str, np.ndarray] = {}
        parts = torch.from_numpy(rows).split(self._sizes)
        for number, (inputs, batch, labels) in enumerate(self._batches):
            replace = functools.partial(self._replace, batch, parts[number])
            with self._net.hooked(self._hook, replace):
                spliced, owners = self._run(batch, labels)
            intact = self._intact_outputs(number).to(spliced.device)
            for name, terms in self._measure(intact, spliced, labels).items():
                sums = measures.setdefault(name, np.zeros((self._count, 2)))
                np.add.at(sums, inputs[owners.cpu().numpy()], torch.stack(terms, 1).cpu().numpy())
        return measures
