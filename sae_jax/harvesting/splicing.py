"""In the model's process: how its output changes when a hook's rows are replaced."""

import functools

import numpy as np
import pyarrow as pa
import torch

from sae_jax.data import harvested
from sae_jax.data.harvested import Origin
from sae_jax.harvesting.inputs import Preprocessor, Tokeniser
from sae_jax.harvesting.network import CAUSAL, DEVICE, MASKED, Batch, network_of

_BATCH_TOKENS = 128 if DEVICE.type == "cpu" else 2048
"""Each has a score for every word of the vocabulary."""
_MASKED_SHARE = 0.15
_KEPT_BYTES = 2**30


class Splicer:
    """Some held-out inputs. `rows` has the activations of their ordinary tokens at the hook, and
    then at a transcoder's target. The last are the ones to replace."""

    def __init__(self, origin: Origin, inputs: pa.Table) -> None:
        self._network = net = network_of(origin)
        hooks = [origin["hook"], *filter(None, [origin.get("target")])]
        self._hook, self._count, self._intact = hooks[-1], len(inputs), dict[int, torch.Tensor]()
        self._has_scores = net.head in (CAUSAL, MASKED) or (
            "Classification" in type(net.model).__name__ and net.tower is net.base
        )
        if origin["of_images"]:
            images, pictures = Preprocessor(net), inputs[harvested.PICTURE].to_pylist()
            batches = images.batches([images.from_picture(bytes(one)) for one in pictures])
        else:
            texts = Tokeniser(net, origin["context_size"])
            self._mask = texts.library.mask_token_id
            batches = texts.batches(inputs[harvested.TOKEN_IDS].to_pylist(), _BATCH_TOKENS)
        self._tasks = [(numbers, *self._task(batch)) for numbers, batch in batches]
        each = [net.activations(task[1], hooks) for task in self._tasks]
        self.rows = [torch.cat([own[h][0] for own in each]).float().cpu().numpy() for h in hooks]
        self._sizes = [len(own[self._hook][0]) for own in each]

    def _task(self, batch: Batch) -> tuple[Batch, torch.Tensor | None]:
        """The batch to run, and the token to predict at each place, or -1."""
        if self._network.head not in (CAUSAL, MASKED) or batch.ordinary is None:
            return batch, None
        ids = batch.inputs["input_ids"]
        if self._network.head == CAUSAL:
            has_next = torch.nn.functional.pad(batch.inputs["attention_mask"][:, 1:], (0, 1)) > 0
            return batch, torch.where(batch.ordinary & has_next, ids.roll(-1, 1), -1)
        draws = torch.rand(ids.shape, generator=torch.Generator().manual_seed(int(ids.sum())))
        hidden = batch.ordinary & (draws < _MASKED_SHARE).to(ids.device)
        inputs = {**batch.inputs, "input_ids": torch.where(hidden, self._mask, ids)}
        return Batch(inputs, batch.ordinary & ~hidden), torch.where(hidden, ids, -1)

    def _outputs(self, batch: Batch, targets: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """The scores or last hidden states that count, and the input that each belongs to."""
        net = self._network
        values = (
            net.model(**batch.inputs).logits if self._has_scores else net.tower(**batch.inputs)[0]
        )
        if values.ndim != 3:
            values = values.flatten(2).transpose(1, 2) if values.ndim > 3 else values[:, None]
        real = batch.inputs.get("attention_mask")
        counts = torch.ones_like(values[..., 0]) if real is None or values.shape[1] == 1 else real
        counts = counts > 0 if targets is None else targets >= 0
        return values[counts].float(), counts.nonzero()[:, 0]

    def _intact_outputs(self, number: int) -> torch.Tensor:
        """Kept for the next trial, as far as memory allows."""
        if (outputs := self._intact.get(number)) is None:
            outputs = self._outputs(*self._tasks[number][1:])[0]
            if self._has_scores:
                outputs = outputs.log_softmax(1)
            if sum(kept.nbytes for kept in self._intact.values()) + outputs.nbytes < _KEPT_BYTES:
                self._intact[number] = outputs.cpu()
        return outputs

    def _splice(self, batch: Batch, rows: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        value = value.clone(memory_format=torch.contiguous_format)
        view, ordinary = self._network.tokens(self._hook, value, batch)
        view[ordinary] = rows.to(value)
        return value

    @torch.inference_mode()
    def changes(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """With `rows` spliced in: for each measure, every input's sum and weight."""
        found: dict[str, np.ndarray] = {}
        parts = torch.from_numpy(rows).split(self._sizes)
        for number, (numbers, batch, targets) in enumerate(self._tasks):
            with self._network.tapped(
                self._hook, functools.partial(self._splice, batch, parts[number])
            ):
                spliced, owners = self._outputs(batch, targets)
            intact = self._intact_outputs(number).to(spliced.device)
            for name, terms in self._terms(intact, spliced, targets).items():
                sums = found.setdefault(name, np.zeros((self._count, 2)))
                np.add.at(sums, numbers[owners.cpu().numpy()], torch.stack(terms, 1).cpu().numpy())
        return found

    def _terms(
        self, intact: torch.Tensor, spliced: torch.Tensor, targets: torch.Tensor | None
    ) -> dict[str, list[torch.Tensor]]:
        if not self._has_scores:
            both = spliced - intact, intact - intact.mean(0)
            return {"output_fvu": [gap.square().sum(1) for gap in both]}
        gaps, ones = intact - spliced.log_softmax(1), intact.new_ones(len(intact))
        terms = {"kl": [torch.linalg.vecdot(intact.exp(), gaps), ones]}
        if targets is not None:
            places = torch.arange(len(intact)), targets[targets >= 0]
            terms |= {
                "ce_increase": [gaps[places], ones],
                "ce": [gaps[places] - intact[places], ones],
            }
        return terms
